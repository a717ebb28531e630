"""Put weights into any network."""

from __future__ import annotations

import contextlib
import math
from typing import NamedTuple

from torch import nn

from ..errors import UserError
from .drct import from_drct, is_drct
from .settings import FREE_SETTINGS, is_haat, read_settings, saved_settings, upsampler_settings
from .weights import SETTINGS_KEY, State, Weights


class Fit(NamedTuple):
    loaded: list[str]
    new: list[str]  # the network's weights that keep their starting values
    unused: list[str]  # the file's weights that have no place
    conflicts: list[str]  # settings that differ between the two


def fit_weights(
    net: nn.Module, weights: Weights, *, strict: bool = True, rescale: bool = False
) -> Fit:
    """Load the weights whose names and shapes match. With `strict`, all of them have to.

    Even then, HGABs may be new, as they start as the identity. With `rescale`, so may the layers
    that differ between scales, and as training must follow, `repeat_edges` may change.
    """
    own, state, source = net.state_dict(), dict(weights.state), weights.source
    if not is_drct(own):
        state = from_drct(state)
    free = {*FREE_SETTINGS, "upscale", "repeat_edges"} if rescale else set(FREE_SETTINGS)
    conflicts = _conflicting_settings(weights, own, free)

    may_be_new = set()
    if not any(".hgab." in key for key in state):
        may_be_new = {key for key in own if ".hgab." in key}
    if rescale and _only_the_scale_differs(state, own):
        state = _with_upsampler_moved(state, own)
        may_be_new |= {key for key in own if key.startswith("upsampler.") and key not in state}

    keys = [key for key in own if key != SETTINGS_KEY]
    loaded = {
        key: state[key] for key in keys if key in state and state[key].shape == own[key].shape
    }
    new = [key for key in keys if key not in loaded]
    unused = [key for key in state if key not in loaded and key != SETTINGS_KEY]
    misfits = [key for key in dict.fromkeys(new + unused) if key not in may_be_new]
    if strict and conflicts:
        raise UserError(f"{source}: {conflicts[0]}")
    if misfits and (strict or not loaded):
        raise UserError(f"{source}: {_explain(misfits, state, own, free)}")
    for key, value in loaded.items():
        if not value.isfinite().all():
            raise UserError(f"{source}: {key} is not finite")
    net.load_state_dict(own | loaded)
    return Fit(list(loaded), new, unused, conflicts)


def _conflicting_settings(weights: Weights, own: State, free: set[str]) -> list[str]:
    if "conv_first.weight" not in own:  # then any extra state is another network's
        return []
    theirs, ours = saved_settings(weights.state, weights.source), saved_settings(own, "the network")
    if is_drct(weights.state):
        theirs = {"bicubic_skip": False, "repeat_edges": False}
    if not all(any(".grid_msa." in key for key in keys) for keys in (weights.state, own)):
        free = free | {"grid_interval"}
    return [
        f"the weights have {name}={theirs[name]}, the network {value}"
        for name, value in ours.items()
        if name in theirs.keys() - free and not math.isclose(theirs[name], value, rel_tol=1e-2)
    ]


def _only_the_scale_differs(state: State, own: State) -> bool:
    try:
        theirs, ours = upsampler_settings(state), upsampler_settings(own)
    except (KeyError, ValueError):  # not HAAT's upsampler
        return False
    return theirs["upsampler"] == ours["upsampler"] and theirs["upscale"] != ours["upscale"]


def _with_upsampler_moved(state: State, own: State) -> State:
    """Keep only those layers of the upsampler that serve the new scale too, in their new places."""
    old, new = (
        sorted({key.rsplit(".", 1)[0] for key in keys if key.startswith("upsampler.")})
        for keys in (state, own)
    )
    moved = {key: value for key, value in state.items() if not key.startswith("upsampler.")}
    for was, now in [*zip(old[:-1], new[:-1], strict=False), (old[-1], new[-1])]:
        for kind in "weight", "bias":
            value = state.get(f"{was}.{kind}")
            if value is not None and value.shape == own[f"{now}.{kind}"].shape:
                moved[f"{now}.{kind}"] = value
    return moved


def _explain(misfits: list[str], state: State, own: State, free: set[str]) -> str:
    """The setting that differs if both are stock networks, and otherwise the first weight."""
    if is_haat(state) and is_haat(own):
        with contextlib.suppress(UserError):
            theirs, ours = read_settings(state, ""), read_settings(own, "")
            harmless = free | {"grid_interval"}
            if not theirs["hgab"]:
                harmless.add("hgab")
            for name, value in theirs.items():
                if name not in harmless and ours.get(name, value) != value:
                    return f"the weights have {name}={value}, the network {ours[name]}"
    key = misfits[0]
    if key not in state:
        problem = f"{key} is missing"
    elif key not in own:
        problem = f"{key} has no place in the network"
    else:
        problem = f"{key} is {list(state[key].shape)}, not {list(own[key].shape)}"
    more = f" (and {len(misfits) - 1} more)" if len(misfits) > 1 else ""
    return f"the weights do not fit: {problem}{more}"
