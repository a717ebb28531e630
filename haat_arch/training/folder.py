"""A run's folder: where to start from, and what to save, keep and prune."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from basicsr.utils.misc import mkdir_and_rename

from ..checkpoint.files import read_file, write_file
from ..errors import UserError
from ..files import PARTIAL, exclusive
from ..option_file import Options
from .model import Reliable

FORMAT_VERSION = 1


def numbered(folder: Path, pattern: str) -> list[tuple[int, Path]]:
    """The files whose names match a pattern with a step in it, by step."""
    matches = ((re.fullmatch(pattern, path.name), path) for path in folder.glob("*"))
    return sorted((int(match[1]), path) for match, path in matches if match)


def weight_files(opt: Options, state: Path, step: int) -> dict[str, Path]:
    """The weights that belong to a training state, by network: 'g', 'd'."""
    labels = [key.removeprefix("network_") for key in opt if key.startswith("network_")]
    models = state.absolute().parent.parent / "models"
    return {label: models / f"net_{label}_{step}.pth" for label in labels}


def read_state(opt: Options, path: Path) -> dict[str, Any]:
    """A training state, ours or stock BasicSR's, provided that its weights are whole too."""
    state = read_file(path)
    if not (isinstance(state, dict) and {"iter", "optimizers"} <= state.keys()):
        raise UserError(f"{path}: not a training state")
    if state.get("format", 0) > FORMAT_VERSION:
        raise LaterFormat(f"{path}: format {state['format']} is from a later release; upgrade haat")
    for weights in weight_files(opt, path, state["iter"]).values():
        read_file(weights)
    return state


class LaterFormat(UserError):
    """Not damage: falling back to an older state would overwrite this one."""


class RunFolder:
    """`experiments/<name>`. Only rank 0 uses it."""

    def __init__(self, opt: Options) -> None:
        self.opt, self.home = opt, Path(opt["path"]["experiments_root"])
        self.models, self.states = self.home / "models", self.home / "training_states"
        self.best = self.models / "net_g_best.pth"

    @contextmanager
    def claimed(self, notes: list[str]) -> Iterator[Path | None]:
        """Hold the folder, and give the state to resume from, if any."""
        self.home.mkdir(parents=True, exist_ok=True)
        with exclusive(self.home):
            state = self._starting_state(notes)
            if state or not any(self.models.glob("*.pth")):
                for leftover in self.home.glob(f"*/.*{PARTIAL}"):
                    leftover.unlink()
                yield state
                return
            mkdir_and_rename(str(self.home))
        with self.claimed(notes) as state:
            yield state

    def _starting_state(self, notes: list[str]) -> Path | None:
        states = numbered(self.states, r"(\d+)\.state")
        if self.opt["auto_resume"] and states:
            for _, path in reversed(states):
                try:
                    read_state(self.opt, path)
                    return path
                except LaterFormat:
                    raise
                except UserError as error:
                    notes.append(f"Cannot resume from {path.name}: {error}")
            raise UserError(f"no training state in {self.states} is whole. {notes[-1]}")

        steps = [step for step, _ in states + numbered(self.models, r"net_\w+_(\d+)\.pth")]
        if named := self.opt["path"].get("resume_state"):
            step = read_state(self.opt, path := Path(named))["iter"]
            own = path.resolve().parent == self.states.resolve()
            if steps and not (own and max(steps) <= step):
                raise UserError(
                    f"{self.home} has checkpoints, up to step {max(steps)}, that resuming from "
                    f"{named} would overwrite; choose another name"
                )
            return path
        has_checkpoints = states or any(self.models.glob("*.pth"))
        if has_checkpoints and not (self.opt["auto_resume"] or self.opt["debug"]):
            raise UserError(
                f"{self.home} already has checkpoints; "
                "continue it with --auto_resume, or choose another name"
            )
        return None

    def save(self, model: Reliable, epoch: int, step: int, state: dict[str, Any]) -> None:
        """Write the weights and then the state, whose presence marks the save as complete."""
        model.save(epoch, step)
        state = {
            **state,
            "format": FORMAT_VERSION,
            "epoch": epoch,
            "iter": step,
            "optimizers": [optimizer.state_dict() for optimizer in model.optimizers],
            "schedulers": [scheduler.state_dict() for scheduler in model.schedulers],
        }
        write_file(state, self.states / f"{step}.state")
        if keep := self.opt["logger"].get("keep_checkpoints"):
            states = [entry for entry in numbered(self.states, r"(\d+)\.state") if entry[0] <= step]
            for old, path in states[:-keep]:
                for file in path, *weight_files(self.opt, path, old).values():
                    file.unlink(missing_ok=True)

    def keep_if_best(self, model: Reliable, step: int, dataset: str, value: float) -> None:
        """The record lives in the best checkpoint itself, so the two cannot disagree."""
        metric = next(iter(self.opt["val"]["metrics"].values()))
        measure = {"dataset": dataset, "metric": metric}
        if math.isnan(value):
            return
        if self.best.exists():
            record = read_file(self.best).get("best", {"iter": "other"})
            if any(record.get(key) != own for key, own in measure.items()):
                self.best.rename(self.best.with_stem(f"net_g_best_at{record['iter']}"))
            elif (value - record["value"]) * (-1 if metric.get("better") == "lower" else 1) <= 0:
                return
        nets = {"params": model.net_g, "params_ema": getattr(model, "net_g_ema", None)}
        weights = model.weights({key: net for key, net in nets.items() if net is not None}, "g")
        write_file({**weights, "best": {**measure, "value": value, "iter": step}}, self.best)
