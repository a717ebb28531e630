"""DRCT's weights under our names."""

from __future__ import annotations

import re
from typing import Any

from .weights import State


def is_drct(state: State) -> bool:
    return "layers.0.swin1.norm1.weight" in state


def from_drct(state: State) -> State:
    """Rename DRCT's weights to ours and drop its masks and indices. Others pass unchanged."""
    if not is_drct(state):
        return state
    stages = sum(bool(re.fullmatch(r"upsample\.\d+\.weight", key)) for key in state)
    renames: list[tuple[str, Any]] = [
        (r"^layers\.(\d+)\.adjust(\d)", r"layers.\1.swin\2.transition"),
        (r"^layers\.(\d+)\.swin(\d)", lambda m: f"groups.{m[1]}.sdrcb.layers.{int(m[2]) - 1}"),
        (r"relative_position_bias_table$", "position_table"),
        (r"^patch_embed\.norm\.", "norm_first."),
        (r"^norm\.", "norm_last."),
        (r"^conv_after_body\.", "conv_body."),
        (r"^conv_before_upsample\.", "upsampler."),
        (r"^upsample\.(\d+)", lambda m: f"upsampler.{int(m[1]) + 2}"),
        (r"^conv_last\.", f"upsampler.{2 + 2 * stages}."),
    ]
    renamed = {}
    for key, value in state.items():
        if not key.endswith(("attn_mask", "relative_position_index")):
            for pattern, replacement in renames:
                key = re.sub(pattern, replacement, key)
            renamed[key] = value.squeeze((2, 3)) if key.endswith("transition.weight") else value
    return renamed
