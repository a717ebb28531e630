"""Continue from a training state, under today's options."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

from ..checkpoint.settings import FREE_SETTINGS
from ..errors import UserError
from ..option_file import Options
from .folder import read_state, weight_files
from .model import Reliable
from .stream import samples_per_step


def fixed_options(opt: Options) -> dict[str, Any]:
    """The options that a resumed run cannot follow if they change. All others take effect."""
    fixed = {key: opt[key] for key in ("model_type", "scale")}
    for section, values in opt.items():
        if section.startswith("network_") and isinstance(values, dict):
            fixed |= {f"{section}:{k}": v for k, v in values.items() if k not in FREE_SETTINGS}
    for key, value in opt["train"].items():
        if key.startswith("optim_") and isinstance(value, dict):
            fixed[f"train:{key}:type"] = value["type"]
    return fixed | {f"path:{k}": v for k, v in opt["path"].items() if "pretrain_network" in k}


def prepare(opt: Options, path: Path) -> dict[str, Any]:
    """Read a state, refuse edits that it cannot follow, and point the options at its weights."""
    state, now = read_state(opt, path), fixed_options(opt)
    then = state.setdefault("fixed", now)  # stock BasicSR's states do not say
    for key in sorted(then.keys() | now.keys()):
        dropped_start = key.startswith("path:") and now.get(key) is None
        if then.get(key) != now.get(key) and not dropped_start:
            raise UserError(
                f"{key} was {then.get(key)!r} when {path} was saved and is now {now.get(key)!r}. "
                "Undo that, or start another name with path:pretrain_network_g"
            )
    if state["iter"] > opt["train"]["total_iter"]:
        raise UserError(f"train:total_iter is below the {state['iter']} steps of {path}")
    state.setdefault("samples", state["iter"] * samples_per_step(opt))
    if "seed" in state:
        opt.setdefault("manual_seed", state["seed"])
    opt["resuming"] = True
    for label, weights in weight_files(opt, path, state["iter"]).items():
        opt["path"][f"pretrain_network_{label}"] = str(weights)
        opt["path"].update({f"param_key_{label}": "params", f"strict_load_{label}": True})
    return state


def restore(model: Reliable, state: dict[str, Any]) -> None:
    """Take the optimisers' memory from the state, and their settings from the options."""
    try:
        for optimizer, saved in zip(model.optimizers, state["optimizers"], strict=True):
            for group, old in zip(optimizer.param_groups, saved["param_groups"], strict=True):
                old.update({key: value for key, value in group.items() if key != "params"})
            optimizer.load_state_dict(saved)
    except ValueError as error:
        raise UserError(f"the training state does not fit the optimisers: {error}") from error
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*lr_scheduler.step")
        for step in range(1, state["iter"] + 1):  # a replay, so that an edited schedule counts
            model.update_learning_rate(step, model.opt["train"]["warmup_iter"])
