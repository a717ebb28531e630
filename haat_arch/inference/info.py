"""`haat info`, and what a network costs."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from ..checkpoint.blueprint import Blueprint
from ..checkpoint.settings import read_settings
from ..checkpoint.weights import read_weights
from .networks import Model, SpandrelNetwork, adapt


class Cost(NamedTuple):
    parameters: int
    macs: int  # multiply-adds in convolutions and matrix products, those of attention included

    @classmethod
    def of(cls, net: Any, width: int, height: int) -> Cost:
        try:
            flops = _count_flops(copy.deepcopy(net).to("meta"), width, height)
        except (NotImplementedError, RuntimeError):  # it looks at values, so it has to run
            flops = _count_flops(net, width, height)
        return cls(sum(p.numel() for p in net.parameters()), flops // 2)


def _count_flops(net: Any, width: int, height: int) -> int:
    image = next(net.parameters()).new_zeros(1, net.in_chans, height, width)
    # The counter does not see into the CPU's fused attention.
    plain = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with torch.no_grad(), plain, FlopCounterMode(display=False) as counter:
        net.eval()(image)
    return counter.get_total_flops()


def describe(model: Model, width: int, height: int) -> str:
    net, settings = _open(model)
    cost = Cost.of(net, width, height)
    lines = {
        **settings,
        "parameters": f"{cost.parameters:,}",
        "MACs": f"{cost.macs / 1e9:,.1f} G for a {width}x{height} input",
        "FLOPs": f"{2 * cost.macs / 1e9:,.1f} G (a multiply-add counts as two)",
    }
    return "\n".join(f"{name:<15} {value}" for name, value in lines.items())


def _open(model: Model) -> tuple[Any, dict[str, Any]]:
    source = str(model.checkpoint)
    if Path(source).suffix.lower() in (".yml", ".yaml"):
        blueprint = Blueprint.from_recipe(source)
        net = adapt(blueprint.build(source), blueprint)
    else:
        net = model.open()
        if isinstance(net, SpandrelNetwork):
            return net, {"type": net.name, "upscale": net.upscale, "in_chans": net.in_chans}
        blueprint = model.blueprint(read_weights(source))
    if blueprint.is_stock:
        return net, {"type": blueprint.name, **read_settings(net.state_dict(), source)}
    return net, {"type": blueprint.name, **blueprint.complete_arguments()}
