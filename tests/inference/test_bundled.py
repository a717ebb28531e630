"""The trained weights: their output, and what the other ways of running them cost."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from skimage import data

from benchmarks.damaged import usual_damage
from haat_arch import load, upscale
from haat_arch.checkpoint.files import BUNDLED, locate
from haat_arch.data.bicubic import shrink
from haat_arch.data.picture import BYTE
from haat_arch.inference.scoring import bicubic
from tests.helpers import photo, psnr, read_rgb, write_rgb

PINNED = {
    "photo-x2": [0.25746, 0.53371, 0.62053, 0.21313],
    "photo-x4": [0.52105, 0.47501, 0.64477, 0.21243],
    "tiny-x2": [0.03926, 0.6763, 0.83323, 0.35025],
    "tiny-x3": [0.87454, -0.03603, 0.1666, 0.34677],
    "tiny-x4": [0.58283, 0.56482, 0.66151, 0.35937],
}


@pytest.mark.parametrize("name", BUNDLED)
def test_output_is_pinned(name):
    net = load(name)
    with torch.no_grad():
        y = net((torch.arange(3 * 9 * 11) * 37 % 101 / 100).view(1, 3, 9, 11))
    assert [*y[0, :, 5, 7].tolist(), y.std().item()] == pytest.approx(PINNED[name], abs=2e-4)
    assert sum(p.numel() for p in net.parameters()) <= 1e6 and locate(name).stat().st_size <= 4e6
    assert all(group.hgab.norm1.weight.abs().max() > 0.01 for group in net.groups)


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_the_default_beats_bicubic(haat, scale):
    original = photo(120, 120)
    small = write_rgb(Path("a.png"), shrink(original, scale))
    haat("upscale", small, *["--scale", scale] * (scale != 4))
    baseline = psnr(bicubic(read_rgb(small), BYTE, scale, original.dtype), original)
    assert psnr(read_rgb("upscaled/a.png"), original) > baseline + 1


@pytest.mark.parametrize("scale", [2, 4])
def test_the_default_does_no_harm(scale):
    original = data.astronaut()[40:, 130:][: 48 * scale, : 48 * scale].copy()
    for label, small in usual_damage(original, scale):
        baseline = psnr(bicubic(small, BYTE, scale, original.dtype), original)
        assert psnr(upscale(small, scale=scale), original) > baseline, label


@pytest.mark.parametrize("scale", [2, 4])
def test_the_default_keeps_flat_colours_up_to_the_border(scale):
    colours = [(0, 0, 0), (255, 255, 255), *np.random.default_rng(0).integers(0, 256, (8, 3))]
    for colour in colours:
        got = upscale(np.full((11, 21, 3), colour, np.uint8), scale=scale)
        assert np.abs(got.astype(int) - colour).max() <= 1


@pytest.mark.parametrize(
    ("scale", "name"), [(None, "photo-x4"), (1.5, "photo-x2"), (3, "photo-x4")]
)
def test_which_network_is_the_default(scale, name):
    image = photo(9, 9)
    assert np.array_equal(upscale(image, scale=scale), upscale(image, name, scale=scale))


@pytest.mark.parametrize(("how", "cost"), [({"tile": 32}, 0.02), ({"precision": "bf16"}, 0.01)])
def test_tiles_and_bf16_cost_next_to_nothing(how, cost):
    original = photo(512, 512)
    whole, other = (
        upscale(shrink(original, 4), **{"precision": "fp32"} | way) for way in ({}, how)
    )
    assert psnr(other, original) == pytest.approx(psnr(whole, original), abs=cost)
    assert 0 < np.abs(other.astype(int) - whole).max() <= 6


def test_onnx(haat):
    haat("convert", "photo-x4", "a.onnx")
    haat("convert", "photo-x4", "a.onnx", fails="pass --overwrite")
    assert b"haat_arch.py" not in Path("a.onnx").read_bytes()  # no path of this machine
    session = onnxruntime.InferenceSession("a.onnx", providers=["CPUExecutionProvider"])
    assert session.get_inputs()[0].shape == ["batch", 3, "height", "width"]
    x = torch.tensor(np.stack([photo(45, 70, seed) for seed in range(2)])).permute(0, 3, 1, 2) / 255
    got = session.run(None, {"input": x.numpy()})[0]
    torch.testing.assert_close(torch.from_numpy(got), load("photo-x4")(x), atol=1e-4, rtol=0)
