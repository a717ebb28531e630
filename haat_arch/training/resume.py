"""Continue from a training state, under today's options."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from basicsr.utils import get_root_logger

from ..checkpoint.blueprint import parameters_of
from ..checkpoint.files import read_file, write_file
from ..checkpoint.settings import FREE_SETTINGS
from ..errors import UserError
from .model import ManagedModel
from .recipe import Recipe
from .state import Progress, weight_files
from .weights import load_weights

# Settings with which an optimiser keeps other tensors.
STRUCTURAL = ("amsgrad", "centered", "algo")
POOL = ("queue_lr", "queue_gt", "queue_ptr")  # earlier samples, which Real-ESRGAN's models mix in


def fixed_options(recipe: Recipe) -> dict[str, Any]:
    """The options that a resumed run cannot follow if they change. All others take effect."""
    text = recipe.text()
    fixed = {key: text[key] for key in ("model_type", "scale")}
    for label, blueprint in recipe.networks.items():
        network = {"type": blueprint.name, **blueprint.complete_arguments()}
        fixed |= {f"network_{label}:{key}": value for key, value in network.items()}
    for key, value in text["train"].items():
        if key.startswith("optim_") and isinstance(value, dict):
            fixed[f"train:{key}:type"] = value["type"]
    starts = {
        key: value for key, value in text.get("path", {}).items() if "pretrain_network" in key
    }
    return fixed | {f"path:{key}": value for key, value in starts.items()}


def check_options(recipe: Recipe, progress: Progress, path: Path) -> None:
    """Refuse edits that the state cannot follow. Stock BasicSR's states do not say."""
    if progress.iter > recipe.train.total_iter:
        raise UserError(f"train:total_iter is below the {progress.iter} steps of {path}")
    if progress.fixed is None:
        return
    then, now = (_as_built(fixed, recipe) for fixed in (progress.fixed, fixed_options(recipe)))
    # Another type explains all other differences, so it comes first.
    for key in sorted(then.keys() | now.keys(), key=lambda key: (not key.endswith("type"), key)):
        may_be_dropped = key.startswith(("path:", "train:optim_d")) and now.get(key) is None
        if then.get(key) != now.get(key) and not may_be_dropped:
            raise UserError(
                f"{key} was {then.get(key)!r} when {path} was saved and is now {now.get(key)!r}. "
                "Undo that, or start another name with path:pretrain_network_g"
            )


def _as_built(fixed: Mapping[str, Any], recipe: Recipe) -> dict[str, Any]:
    """With the networks' defaults written out, and without what no weight depends on."""
    defaults = {
        f"network_{label}:{name}": parameter.default
        for label, blueprint in recipe.networks.items()
        for name, parameter in parameters_of(blueprint.maker).items()
        if parameter.default is not parameter.empty
    }
    free = {f"network_g:{name}" for name in (*FREE_SETTINGS, "upscale", "scale")}
    built = {key: value for key, value in {**defaults, **fixed}.items() if key not in free}
    if "network_g:branches" in built:
        built["network_g:branches"] = sorted(built["network_g:branches"])
    return {key: list(value) if isinstance(value, tuple) else value for key, value in built.items()}


def restore(model: ManagedModel, state: dict[str, Any], path: Path) -> None:
    """Take the weights and the optimisers' memory from the state, and settings from the options."""
    recipe = model.run.recipe
    for label, file in weight_files(recipe, path, state["iter"]).items():
        nets = model.generators() if label == "g" else {"params": getattr(model, f"net_{label}")}
        for key, net in nets.items():
            bare, blueprint = model.get_bare_model(net), recipe.networks[label]
            load_weights(bare, blueprint, str(file), key, strict=True, rescale=False)
    try:
        for optimizer, saved in zip(model.optimizers, state["optimizers"], strict=True):
            for group, old in zip(optimizer.param_groups, saved["param_groups"], strict=True):
                _require_same_memory(group, old)
                old.update({key: value for key, value in group.items() if key != "params"})
            optimizer.load_state_dict(saved)
    except ValueError as error:
        raise UserError(f"{path} does not fit the optimisers: {error}") from error
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*lr_scheduler.step")
        for step in range(1, state["iter"] + 1):  # a replay, so that an edited schedule counts
            model.update_learning_rate(step, recipe.train.warmup_iter)
    if hasattr(model, "queue_size"):
        _restore_pool(model, path.parent, state["iter"])


def _require_same_memory(group: dict[str, Any], old: dict[str, Any]) -> None:
    for key in group.keys() & old.keys():
        switched = key == "momentum" and bool(group[key]) != bool(old[key])
        if switched or (key in STRUCTURAL and group[key] != old[key]):
            raise ValueError(f"{key} was {old[key]!r} and is now {group[key]!r}; undo that")


def save_pool(model: ManagedModel, step: int) -> None:
    """The pool is large and each rank has its own, so only the newest is kept."""
    if hasattr(model, POOL[0]):
        run = model.run
        pool = {name: getattr(model, name) for name in POOL}
        made_for = step, run.world.size, run.batch.at_a_time, model.queue_size
        write_file(pool | {"made_for": made_for}, run.states / f"pool_{run.world.rank}.pth")


def _restore_pool(model: ManagedModel, folder: Path, step: int) -> None:
    run = model.run
    file = folder / f"pool_{run.world.rank}.pth"
    pool = read_file(file) if file.exists() else {}
    fits = pool.get("made_for") == (step, run.world.size, run.batch.at_a_time, model.queue_size)
    if fits and pool["queue_gt"].shape[-1] == model.opt.get("gt_size"):
        model.queue_lr, model.queue_gt = (pool[name].to(run.device) for name in POOL[:2])
        model.queue_ptr = pool["queue_ptr"]
    else:
        get_root_logger().info("The pool of earlier samples starts empty")
