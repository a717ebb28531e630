"""`haat info`."""

from __future__ import annotations

from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from ..checkpoint.blueprint import Blueprint
from ..checkpoint.loading import build
from ..checkpoint.settings import read_settings
from ..checkpoint.weights import read_weights
from .networks import Model, adapt


def count_flops(net: torch.nn.Module, channels: int, height: int, width: int) -> int:
    """Multiplications and additions in the matrix products of a network on the meta device."""
    with FlopCounterMode(display=False) as counter:
        net(torch.empty(1, channels, height, width, device="meta"))
    return counter.get_total_flops()


def describe(model: Model, size: int) -> str:
    source = str(model.checkpoint)
    if Path(source).suffix.lower() in (".yml", ".yaml"):
        blueprint = Blueprint.from_recipe(source)
        net = blueprint.build(source)
    else:
        weights = read_weights(source)
        blueprint = model.blueprint(weights)
        net = build(blueprint, weights)
    if blueprint.is_stock:
        settings = read_settings(net.state_dict(), source)
    else:
        settings = blueprint.complete_arguments()
    adapted = adapt(net, blueprint, source)
    flops = count_flops(adapted.to("meta").eval(), adapted.in_chans, size, size)
    lines = {
        "type": blueprint.name,
        **settings,
        "parameters": f"{sum(p.numel() for p in net.parameters()):,}",
        "FLOPs": f"{flops / 1e9:,.1f} G for a {size}x{size} input (a multiply-add counts as two)",
    }
    return "\n".join(f"{name:<16}{value}" for name, value in lines.items())
