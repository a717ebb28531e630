"""Whole training steps: ours through `basicsr train`, the peers through BasicSR's own train.py."""

from __future__ import annotations

import contextlib
import io
import itertools
import logging
import os
import statistics
import sys
from pathlib import Path
from typing import Any

import cv2
import yaml
from skimage import data

from haat_arch.cli import main
from haat_arch.data.prepare import prepare_train
from haat_arch.option_file import read_options

from .common import network, now, peak_bytes

RECIPE = Path(__file__).resolve().parent.parent / "options" / "train_HAAT_SRx4.yml"


def measure_steps(name: str, device: str, batch: int, folder: Path) -> dict:
    """The x4 recipe, without validation. The time is the median between the starts of steps."""
    from basicsr.models.base_model import BaseModel
    from basicsr.train import train_pipeline
    from basicsr.utils.registry import ARCH_REGISTRY

    os.chdir(folder)
    os.mkdir("photos")
    cv2.imwrite("photos/a.png", data.astronaut())
    opt, steps = read_options(RECIPE, []), 30 if device == "cuda" else 5
    opt["datasets"] = {"train": opt["datasets"]["train"]}
    opt["datasets"]["train"].update(batch_size_per_gpu=batch, dataset_enlarge_ratio=1000)
    opt["train"]["total_iter"], opt["num_gpu"] = steps, int(device == "cuda")
    del opt["val"], opt["train"]["batch"]
    if device == "cpu":
        opt["train"]["bf16"] = False  # as stock BasicSR runs the peers
    if name != "HAAT":
        opt["network_g"] = {"type": "peer", "name": name}

        @ARCH_REGISTRY.register()
        def peer(name: str) -> Any:
            return network(name)

    Path("recipe.yml").write_text(yaml.safe_dump(opt))

    starts, update = [], BaseModel.update_learning_rate

    def stamp(*arguments: Any, **keywords: Any) -> None:
        starts.append(now())
        update(*arguments, **keywords)

    BaseModel.update_learning_rate = stamp
    logging.disable(logging.INFO)
    with contextlib.redirect_stdout(io.StringIO()):
        prepare_train([Path("photos")], Path("datasets/DF2K"), [4])
        sys.argv[1:] = ["-opt", "recipe.yml"]
        if name != "HAAT":
            train_pipeline(str(folder))
        elif main(["train", *sys.argv[1:]]):
            raise RuntimeError("training failed")
    first, *later = (end - start for start, end in itertools.pairwise(starts))
    return {"seconds": statistics.median(later), "first": first, "bytes": peak_bytes(device)}
