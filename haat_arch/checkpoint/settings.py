"""The constructor arguments that a stock HAAT's state dict reveals."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import torch

from ..errors import UserError, first_line
from ..haat_arch import BRANCHES, FORMAT_VERSION, HAAT, SAVED_SETTINGS, saved_values
from .weights import SETTINGS_KEY, State

FREE_SETTINGS = ("grid_region", "drop_path_rate", "use_checkpoint", "init")  # suit any weights
BRANCH_LAYERS = dict(zip(BRANCHES, ("w_msa", "sw_msa", "grid_msa", "ca"), strict=True))


def is_haat(state: Mapping[str, Any]) -> bool:
    return "groups.0.sdrcb.layers.0.attn.position_table" in state


def saved_settings(state: State, source: str) -> dict[str, Any]:
    """The settings that no shape reveals, if the state dict has them."""
    if SETTINGS_KEY not in state:
        return {}
    numbers = state[SETTINGS_KEY].flatten().tolist()
    if numbers and numbers[0] > FORMAT_VERSION:
        raise UserError(f"{source}: format {numbers[0]:g} is from a later release; upgrade haat")
    values = saved_values(state[SETTINGS_KEY])
    if len(values) < len(SAVED_SETTINGS) or not all(map(math.isfinite, numbers)):
        raise UserError(f"{source}: {SETTINGS_KEY} is damaged")
    interval, region, img_range, skip, repeat = values[:5]
    saved = round(interval), round(region), float(f"{img_range:.7g}"), skip > 0.5, repeat > 0.5
    return dict(zip(SAVED_SETTINGS, saved, strict=True))


def read_settings(state: State, source: str) -> dict[str, Any]:
    """The constructor arguments of the network that these weights came from."""
    if not is_haat(state):
        raise UserError(f"{source}: not a HAAT or DRCT checkpoint")
    saved = saved_settings(state, source)
    try:
        settings = _settings_from_shapes(state) | saved
        # Shapes that imply a huge network must fail here, before anything is allocated.
        with torch.device("meta"):
            needed = sum(p.numel() for p in HAAT(**settings).parameters())
        if needed > 2 * sum(v.untyped_storage().nbytes() // v.itemsize for v in state.values()):
            raise ValueError("most of the weights are missing")
    except KeyError as error:
        raise UserError(f"{source}: the weight {error} is missing") from error
    except (ArithmeticError, IndexError, StopIteration, TypeError, ValueError) as error:
        raise UserError(f"{source}: weights of no valid network ({first_line(error)})") from error
    return settings


def upsampler_settings(state: State) -> dict[str, Any]:
    widths = {
        int(match[1]): len(value)
        for key, value in state.items()
        if (match := re.fullmatch(r"upsampler\.(\d+)\.weight", key))
    }
    first, *later = (widths[index] for index in sorted(widths))
    if later:
        area, kind = math.prod(width // 64 for width in later[:-1]), "pixelshuffle"
    else:
        area, kind = first // state["conv_first.weight"].shape[1], "pixelshuffledirect"
    return {"upscale": math.isqrt(area), "upsampler": kind}


def _settings_from_shapes(state: State) -> dict[str, Any]:
    dim, channels = state["conv_first.weight"].shape[:2]
    layer = "groups.0.sdrcb.layers"
    growth = len(state[f"{layer}.0.transition.weight"])
    tables = [state[f"{layer}.{j}.attn.position_table"].shape for j in range(5)]
    mlps = [state[f"{layer}.{j}.mlp.fc1.weight"].shape for j in range(3)]
    return {
        **upsampler_settings(state),
        "in_chans": channels,
        "embed_dim": dim,
        "num_groups": len({key.split(".")[1] for key in state if key.startswith("groups.")}),
        "num_heads": next(
            n
            for n in range(1, dim + 1)
            if all(n - (dim + j * growth) % n == table[1] for j, table in enumerate(tables))
        ),
        "window_size": (math.isqrt(tables[0][0]) + 1) // 2,
        "growth": growth,
        "mlp_ratio": max(hidden / width for hidden, width in mlps),
        **_hgab_settings(state, dim),
    }


def _hgab_settings(state: State, dim: int) -> dict[str, Any]:
    """A branch is on if it has weights."""
    hgab = "groups.0.hgab"
    layers = {key.split(".")[3] for key in state if key.startswith(f"{hgab}.")}
    if not layers:
        return {"hgab": False}
    branches = tuple(branch for branch, layer in BRANCH_LAYERS.items() if layer in layers)
    settings: dict[str, Any] = {"hgab": True, "branches": branches}
    for layer in sorted({"w_msa", "sw_msa"} & layers):
        settings["window_heads"] = state[f"{hgab}.{layer}.position_table"].shape[1]
    if "grid" in branches:
        settings["grid_heads"] = len(state[f"{hgab}.grid_msa.bias1.4.weight"])
    if "channel" in branches:
        settings["squeeze_factor"] = dim // len(state[f"{hgab}.ca.squeeze.weight"])
    return settings
