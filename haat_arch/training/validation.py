"""Score a model on a data set, with the images shared among the ranks."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from basicsr.metrics import calculate_metric
from basicsr.models.sr_model import SRModel
from basicsr.utils import get_root_logger, tensor2img
from torch.utils.data import DataLoader, default_collate
from tqdm import tqdm

from ..data.images import Picture, distinct_names, write_picture
from ..devices import tf32
from ..errors import UserError
from . import ranks
from .model import Reliable

SAMPLE_IMAGES = 3  # of each data set, shown in TensorBoard


def validate(
    model: Reliable,
    dataset: Any,
    step: int | None,
    board: Any = None,
    interrupted: Callable[[], bool] = lambda: False,
) -> dict[str, float] | None:
    """The mean of each metric, or None if interrupted. `step` is None in a test."""
    name, settings = dataset.opt["name"], model.opt["val"]
    if type(model).nondist_validation is not SRModel.nondist_validation:  # video models and such
        model.validation(DataLoader(dataset), step or 0, board, settings["save_img"])
        results = getattr(model, "metric_results", {})
        return {key: float(value) for key, value in results.items() if isinstance(value, float)}

    rows: dict[int, dict[str, float]] = {}
    mine = range(model.opt["rank"], len(dataset), model.opt["world_size"])
    labels = distinct_names(Path(Path(pair.lq).name) for pair in getattr(dataset, "pairs", ()))
    quiet = model.opt["rank"] > 0 or not settings.get("pbar", step is None) or None
    with _unwrapped(model), tf32(False):
        for index in tqdm(mine, name, unit="image", leave=False, disable=quiet):
            if interrupted():
                break
            batch = default_collate([dataset[index]])
            source = batch["lq_path"][0]
            images = _run(model, batch, step is None)
            rows[index] = _score(images, settings.get("metrics", {}), source)
            if "img" in images:
                rgb = np.ascontiguousarray(np.atleast_3d(images["img"])[..., ::-1])
                if settings["save_img"]:
                    label = labels[index] if labels else Path(source).stem
                    write_picture(Picture(rgb), _image_path(model.opt, name, label, step))
                if board and len(rows) <= SAMPLE_IMAGES:
                    board.add_image(f"{name}/{index}", rgb[:512, :512], step, dataformats="HWC")

    rows = {index: row for share in ranks.gather(rows) for index, row in share.items()}
    if len(rows) < len(dataset):
        return None
    means = {key: statistics.fmean(row[key] for row in rows.values()) for key in rows[0]}
    lines = "".join(f"\n\t # {key}: {value:.4f}" for key, value in means.items())
    get_root_logger().info(f"Validation {name}{'' if step is None else f' at step {step}'}{lines}")
    for key, value in means.items() if board else ():
        board.add_scalar(f"metrics/{name}/{key}", value, step)
    return means


@contextmanager
def _unwrapped(model: Reliable) -> Iterator[None]:
    """The ranks score different numbers of images, so a forward pass must not wait for others."""
    wrapped, model.net_g = model.net_g, model.get_bare_model(model.net_g)
    for buffer in model.statistics if model.opt["dist"] else ():
        torch.distributed.broadcast(buffer, 0)
    try:
        yield
    finally:
        model.net_g = wrapped


def _run(model: Reliable, batch: dict[str, Any], strict: bool) -> dict[str, np.ndarray]:
    """The output and the original as BasicSR's metrics take them; nothing if it is not finite."""
    model.__dict__.pop("gt", None)
    model.feed_data(batch)
    model.test()
    visuals, source = model.get_current_visuals(), batch["lq_path"][0]
    if not visuals["result"].isfinite().all():
        if strict:
            raise UserError(f"{source}: the network's output is not finite")
        return {}
    if "gt" in visuals and visuals["gt"].shape != visuals["result"].shape:
        raise UserError(
            f"{source}: network_g's output and the HR image differ in size; check scale"
        )
    names = {"img": "result", "img2": "gt"}
    return {name: tensor2img([visuals[key]]) for name, key in names.items() if key in visuals}


def _score(images: dict[str, np.ndarray], metrics: dict[str, Any], source: str) -> dict[str, float]:
    scores = dict.fromkeys(metrics, math.nan)
    for name, metric in metrics.items() if images else ():
        least = 2 * metric.get("crop_border", 0) + (11 if "ssim" in metric["type"] else 1)
        if min(images["img"].shape[:2]) < least:
            raise UserError(f"{source}: too small for {name}, which needs {least} output pixels")
        try:
            scores[name] = float(calculate_metric(images, metric))
        except (AssertionError, AttributeError, IndexError, TypeError, ValueError) as error:
            raise UserError(f"val:metrics:{name} failed on {source}: {error}") from error
    return scores


def _image_path(opt: dict[str, Any], dataset: str, image: str, step: int | None) -> Path:
    home, dataset = Path(opt["path"]["visualization"]), dataset.replace("/", "_")
    if step is None:
        suffix = (opt["val"]["suffix"] or opt["name"]).replace("/", "_")
        return home / dataset / f"{image}_{suffix}.png"
    several = len(opt["datasets"]) > 2  # two sets may have images of one name
    return (home / dataset if several else home) / image / f"{image}_{step}.png"
