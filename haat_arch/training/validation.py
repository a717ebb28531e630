"""Score a model on a data set, with the images shared among the ranks."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from basicsr.metrics import calculate_metric
from basicsr.models.sr_model import SRModel
from basicsr.utils import get_root_logger
from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate
from tqdm import tqdm

from ..data.listing import distinct_names
from ..data.picture import BYTE, Levels, Picture
from ..data.writing import lossless_suffix, write_picture
from ..devices import tf32
from ..errors import UserError
from ..inference.networks import adapt
from ..inference.sheet import for_display
from ..outputs import Stamp
from .logs import Board
from .model import ManagedModel
from .run import Run
from .schema import registered_model

SAMPLE_IMAGES = 3  # of each data set, shown in TensorBoard


def validate(
    model: ManagedModel,
    dataset: Any,
    step: int | None,
    board: Board,
    interrupted: Callable[[], bool] = lambda: False,
) -> dict[str, float] | None:
    """The mean of each metric, or None if interrupted. `step` is None in a test."""
    run, name, settings = model.run, dataset.opt["name"], model.run.recipe.val
    usual = SRModel, registered_model("RealESRNetModel"), registered_model("RealESRGANModel")
    if not model.inherits("nondist_validation", *usual):  # video models, and those of forks
        with _validating(model):
            model.validation(DataLoader(dataset), step or 0, board.writer, settings.save_img)
        results = getattr(model, "metric_results", {})
        return {key: float(value) for key, value in results.items() if isinstance(value, float)}

    rows: dict[int, dict[str, float]] = {}
    levels = getattr(dataset, "levels", BYTE)
    labels = distinct_names(Path(Path(p.lq or p.gt).name) for p in getattr(dataset, "pairs", ()))
    shown = (step is None if settings.pbar is None else settings.pbar) and run.world.rank == 0
    share = range(run.world.rank, len(dataset), run.world.size)
    with _validating(model):
        for index in tqdm(share, name, unit="image", leave=False, disable=None if shown else True):
            if interrupted():
                break
            batch = default_collate([dataset[index]])
            source = batch["lq_path"][0]
            images = _run(model, batch, levels, strict=step is None)
            rows[index] = _score(images, levels, settings.metrics or {}, source)
            if images and settings.save_img:
                output = images["img"]
                path = _image_path(run, name, labels[index] if labels else Path(source).stem, step)
                path = Path(f"{path}{lossless_suffix(output.shape[2], output.dtype)}")
                write_picture(Picture(output, bands=output.shape[2] != 3), path, Stamp("evaluate"))
            if images and len(rows) <= SAMPLE_IMAGES:
                board.add_image(
                    f"{name}/{index}", for_display(images["img"][:512, :512], levels), step
                )

    rows = {index: row for each in run.world.gather(rows) for index, row in each.items()}
    if len(rows) < len(dataset):
        return None
    means = {key: statistics.fmean(row[key] for row in rows.values()) for key in rows[0]}
    lines = "".join(f"\n\t # {key}: {value:.4f}" for key, value in means.items())
    get_root_logger().info(f"Validation {name}{'' if step is None else f' at step {step}'}{lines}")
    for key, value in means.items():
        board.add_scalar(f"metrics/{name}/{key}", value, step)
    return means


@contextmanager
def _validating(model: ManagedModel) -> Iterator[None]:
    """In fp32, uncompiled as sizes vary, and unwrapped so that no rank waits for another."""
    wrapped, was_training = model.net_g, model.is_train
    if model.run.world.is_launched:
        for buffer in model.statistics:
            torch.distributed.broadcast(buffer, 0)
    model.net_g = model.get_bare_model(wrapped)
    model.is_train = False  # or the Real-ESRGAN models would degrade the images
    try:
        with tf32(False), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        model.net_g, model.is_train = wrapped, was_training


def _run(
    model: ManagedModel, batch: dict[str, Any], levels: Levels, strict: bool
) -> dict[str, np.ndarray]:
    """The output and the original, [H, W, C] in the data's type; nothing if it is not finite."""
    if hasattr(model, "gt"):  # a set may have no HR images
        del model.gt
    model.feed_data(batch)
    if model.inherits("test", SRModel):
        model.output = _predict(model)
    else:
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
    dtype = np.dtype(batch.get("gt_dtype", ["uint8"])[0])
    return {
        name: levels.from_unit(visuals[key][0].float().permute(1, 2, 0).numpy(), dtype)
        for name, key in (("img", "result"), ("img2", "gt"))
        if key in visuals
    }


@torch.no_grad()
def _predict(model: ManagedModel) -> Tensor:
    """SRModel's `test`, with the padding and the tiles that HAT's and DRCT's models add."""
    recipe = model.run.recipe
    net = list(model.generators().values())[-1]  # the EMA network, if there is one
    was_training = net.training
    padded = adapt(net.eval(), recipe.networks["g"]) if hasattr(net, "window_size") else net
    if recipe.tile.tile_size is None:
        output = padded(model.lq)
    else:
        output = _in_tiles(padded, model.lq, recipe.tile.tile_size, recipe.tile.tile_pad)
    net.train(was_training)
    return output


def _in_tiles(net: nn.Module, image: Tensor, size: int, margin: int) -> Tensor:
    """HAT's tiles, which unlike those of `haat upscale` are not blended."""
    rows = []
    for top in range(0, image.shape[2], size):
        above, tiles = min(margin, top), []
        strip = image[:, :, top - above : top + size + margin]
        for left in range(0, image.shape[3], size):
            before = min(margin, left)
            tile = net(strip[:, :, :, left - before : left + size + margin])
            scale = tile.shape[2] // strip.shape[2]
            tile = tile[:, :, above * scale :, before * scale :]
            tiles.append(tile[:, :, : size * scale, : size * scale])
        rows.append(torch.cat(tiles, 3))
    return torch.cat(rows, 2)


def _score(
    images: dict[str, np.ndarray], levels: Levels, metrics: Mapping[str, Any], source: str
) -> dict[str, float]:
    if not images:
        return dict.fromkeys(metrics, math.nan)
    scores, inputs = {}, {name: levels.for_metrics(image) for name, image in images.items()}
    for name, metric in metrics.items():
        least = 2 * metric.get("crop_border", 0) + (11 if "ssim" in metric["type"] else 1)
        if min(images["img"].shape[:2]) < least:
            raise UserError(f"{source}: too small for {name}, which needs {least} output pixels")
        try:
            scores[name] = float(calculate_metric(inputs, metric))
        except (AssertionError, AttributeError, IndexError, TypeError, ValueError) as error:
            raise UserError(f"val:metrics:{name} failed on {source}: {error}") from error
    return scores


def _image_path(run: Run, dataset: str, image: str, step: int | None) -> Path:
    """Without its suffix."""
    dataset = dataset.replace("/", "_")
    if step is None:
        ending = (run.recipe.val.suffix or run.name).replace("/", "_")
        return run.pictures / dataset / f"{image}_{ending}"
    several = len(run.recipe.datasets) > 2  # two sets may have images of one name
    return (run.pictures / dataset if several else run.pictures) / image / f"{image}_{step}"
