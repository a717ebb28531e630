"""A training state: how far a run has come, and the files that go with that."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..checkpoint.files import read_file
from ..errors import UserError
from .recipe import Recipe

FORMAT_VERSION = 1
DIVERGED = 10  # a loss this many times its lowest average above that average


@dataclass
class Progress:
    """What a state records beside the optimisers. A field that an older state lacks is harmless."""

    iter: int = 0
    samples: int | None = None  # None in stock BasicSR's states
    seed: int | None = None
    fixed: dict[str, Any] | None = None  # the options that may not change
    named_state: str | None = None  # what path:resume_state said; "" if nothing
    good_step: int = 0  # the newest save whose weights then gave a sane loss
    average_loss: float | None = None
    lowest_loss: float | None = None

    @classmethod
    def of(cls, state: dict[str, Any]) -> Progress:
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: state[name] for name in names if name in state})

    def is_sane(self, loss: float) -> bool:
        """Whether a loss shows no divergence. It then counts towards the average."""
        lowest = loss if self.lowest_loss is None else self.lowest_loss
        if not math.isfinite(loss) or loss > lowest + DIVERGED * abs(lowest):
            return False
        before = loss if self.average_loss is None else self.average_loss
        self.average_loss = 0.9 * before + 0.1 * loss
        self.lowest_loss = min(lowest, self.average_loss)
        return True


class LaterFormat(UserError):
    """Not damage: falling back to an older state would overwrite this one."""


def weight_files(recipe: Recipe, state: Path, step: int) -> dict[str, Path]:
    """The weights that belong to a training state, by network: 'g', 'd'."""
    models = state.absolute().parent.parent / "models"
    files = {label: models / f"net_{label}_{step}.pth" for label in recipe.networks}
    # A third network, such as a frozen teacher, need not be saved.
    return {label: path for label, path in files.items() if label in ("g", "d") or path.exists()}


def read_state(recipe: Recipe, path: Path) -> dict[str, Any]:
    """A training state, ours or stock BasicSR's, provided that its weights are whole too."""
    state = read_file(path)
    if not (isinstance(state, dict) and {"iter", "optimizers"} <= state.keys()):
        raise UserError(f"{path}: not a training state")
    if state.get("format", 0) > FORMAT_VERSION:
        raise LaterFormat(f"{path}: format {state['format']} is from a later release; upgrade haat")
    for weights in weight_files(recipe, path, state["iter"]).values():
        read_file(weights)
    return state
