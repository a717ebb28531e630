"""Small networks, pictures and processes for the tests."""

import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import torch
from skimage import data

from haat_arch import HAAT

ROOT = Path(__file__).parent.parent
SMALL = {
    "embed_dim": 12,
    "num_groups": 1,
    "num_heads": 2,
    "window_size": 4,
    "growth": 5,
    "grid_interval": 2,
    "grid_region": 8,
    "grid_heads": 2,
    "window_heads": 2,
    "squeeze_factor": 2,
}


def randomise(net, seed=0, gain=1.0):
    """Weights under which every branch counts: no zero gains, and far from uniform attention."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, p in net.named_parameters():
            noise = torch.randn(p.shape, generator=generator)
            if "table" in name:
                p.copy_(noise)
            elif p.ndim > 1:
                p.copy_(gain * noise / p[0].numel() ** 0.5)
            else:
                p.copy_(0.2 * noise + name.endswith("weight"))
    return net


def small_net(seed=0, **settings):
    return randomise(HAAT(**{"upscale": 2, **SMALL, **settings}), seed).eval()


def small_drct(upscale=2, groups=2):
    from spandrel.architectures.DRCT import DRCT

    net = DRCT(
        img_size=8,
        embed_dim=12,
        depths=(6,) * groups,
        num_heads=(3,) * groups,
        window_size=4,
        gc=5,
        upscale=upscale,
        upsampler="pixelshuffle",
    )
    return randomise(net).eval()


def photo(height=48, width=48, seed=0):
    """A piece of a real photograph: uint8 RGB."""
    top, left = np.random.default_rng(seed).integers(0, 512 - max(height, width) + 1, 2)
    return data.astronaut()[top : top + height, left : left + width].copy()


def write_rgb(path, rgb):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix.lower(), rgb[..., ::-1])[1].tobytes())
    return path


def read_rgb(path):
    return cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB)


def psnr(a, b):
    return 10 * np.log10(255**2 / max(np.mean((a.astype(float) - b) ** 2), 1e-10))


def start(*arguments, env=None, **options):
    """Start Python, with its output merged into one pipe."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "OMP_NUM_THREADS": "1", **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def finish(process, code=0):
    """The output of a process, which must end with this exit code (None: any but zero)."""
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode != 0 if code is None else process.returncode == code, output
    return output


def python(*arguments, **options):
    return finish(start(*arguments, **options))
