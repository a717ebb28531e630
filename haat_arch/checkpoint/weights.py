"""What a checkpoint holds: a state dict and, unless it is the stock network's, whose it is."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import UserError
from ..haat_arch import SAVED_SETTINGS, saved_values
from .blueprint import Blueprint
from .files import PathLike, read_file

State = dict[str, Tensor]

SETTINGS_KEY = "_extra_state"
# Where BasicSR, Lightning, timm and plain training loops keep a state dict, the best first.
CONTAINERS = (
    *("params_ema", "params-ema", "params"),
    *("state_dict_ema", "state_dict", "model_state_dict", "model", "net"),
)


class Weights(NamedTuple):
    state: State
    source: str  # for messages
    container: str = "state dict"
    network: Blueprint | None = None  # what our trainer built, unless that was the stock HAAT

    @property
    def of_another_class(self) -> bool:
        return self.network is not None or is_marked(self.state)


def read_weights(path: PathLike, prefer: str | None = "params_ema") -> Weights:
    return pick_weights(read_file(path), path, prefer)


def pick_weights(contents: Any, source: PathLike, prefer: str | None = "params_ema") -> Weights:
    """The state dict inside a checkpoint, without any wrapper's prefix."""
    if isinstance(contents, Mapping):
        only = list(contents) if len(contents) == 1 else []
        for container in (prefer, *CONTAINERS, *only):
            if container and _is_state(contents.get(container)):
                network = Blueprint.from_record(contents.get("network"), source)
                return Weights(_unwrapped(contents[container]), str(source), container, network)
        if _is_state(contents):
            return Weights(_unwrapped(contents), str(source))
    raise UserError(f"{source}: holds no network weights ('params_ema', 'params' or a state dict)")


def checkpoint_of(nets: Mapping[str, nn.Module], blueprint: Blueprint | None) -> dict[str, Any]:
    """What we write for the networks that a blueprint built: a state dict under each key."""
    contents: dict[str, Any] = {}
    if blueprint and not blueprint.is_stock:
        contents["network"] = blueprint.record()
    for key, net in nets.items():
        state = contents[key] = {name: value.cpu() for name, value in net.state_dict().items()}
        if not all(value.isfinite().all() for value in state.values()):
            raise UserError("the weights are no longer finite and were not saved; lower lr")
        if "network" in contents and SETTINGS_KEY in state and not is_marked(state):
            # Tools such as spandrel pass on the state dict alone, so it carries a mark too.
            state[SETTINGS_KEY] = torch.cat([state[SETTINGS_KEY], torch.ones(1)])
    return contents


def is_marked(state: State) -> bool:
    return SETTINGS_KEY in state and len(saved_values(state[SETTINGS_KEY])) > len(SAVED_SETTINGS)


def _is_state(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(map(torch.is_tensor, value.values()))


def _unwrapped(wrapped: Mapping[Any, Tensor]) -> State:
    """Undo DataParallel, torch.compile, torch's AveragedModel and the ema-pytorch package."""
    state = {str(key): value for key, value in wrapped.items() if key != "n_averaged"}
    if averaged := [key for key in state if key.startswith("ema_model.")]:
        state = {key.removeprefix("ema_model."): state[key] for key in averaged}
    return {
        re.sub(r"^(module\.|netG\.)+", "", key.replace("_orig_mod.", "")): value
        for key, value in state.items()
    }
