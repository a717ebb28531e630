"""`haat demo`: data, training, scores and a picture, with no download and no GPU."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from importlib.resources import files
from pathlib import Path

import torch

from .cli.parsers import basicsr_parser
from .console import show
from .data.prepare import prepare_test, prepare_train
from .inference.evaluate import Entrant, Evaluation
from .inference.networks import Model
from .inference.report import as_text, lead_over
from .inference.upscaler import Upscaler
from .training.loop import train

SCALE = 2
PHOTOGRAPHS = {
    "train": ("motorcycle_left.png", "coffee.png", "rocket.jpg", "camera.png", "brick.png"),
    "unseen": ("astronaut.png", "chelsea.png"),
}


def run_demo(folder: Path, steps: int | None = None) -> None:
    with contextlib.suppress(FileNotFoundError):
        if any(folder.iterdir()):  # never mix with what is there: an earlier demo, or other work
            runs = (folder / f"run{n}" for n in itertools.count(2))
            folder = next(run for run in runs if not run.exists())
    photos, data = folder / "photos", folder / "datasets"
    for split, names in PHOTOGRAPHS.items():
        (photos / split).mkdir(parents=True)
        for name in names:
            shutil.copyfile(str(files("skimage") / "data" / name), photos / split / name)
    prepare_train([photos / "train"], data / "train", [SCALE], patch=240)
    prepare_test(photos / "unseen", data / "unseen", [SCALE])

    overrides = [
        f"datasets:train:dataroot_{side}={os.fspath(data / 'train' / store)}.lmdb"
        for side, store in (("gt", "HR"), ("lq", f"LR_x{SCALE}"))
    ]
    overrides.append(f"num_gpu={min(torch.cuda.device_count(), 1)}")
    if steps:
        overrides += [f"train:total_iter={steps}", f"train:scheduler:periods=[{steps}]"]
    recipe = str(Path(__file__).with_name("demo.yml"))
    train(basicsr_parser().parse_args(["train", "-opt", recipe, "--force_yml", *overrides]), folder)

    weights, sheet = folder / "experiments/demo/models/net_g_latest.pth", folder / "comparison.png"
    entrant = Entrant("HAAT", Upscaler(Model(weights).open(), precision="fp32"))
    (result,) = Evaluation([entrant], SCALE, sheet=sheet).run([data / "unseen"])
    gain = lead_over(result, "bicubic").mean
    show(f"\n{as_text([result])}\n\nHAAT against bicubic: {gain:+.2f} dB. See {sheet}")
