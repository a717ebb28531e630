"""`haat info`."""

from __future__ import annotations

from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from .. import checkpoint
from ..errors import UserError
from ..haat_arch import HAAT
from ..option_file import read_options


def count_flops(net: torch.nn.Module, channels: int, height: int, width: int) -> int:
    """Multiplications and additions in the matrix products of a network on the meta device."""
    with FlopCounterMode(display=False) as counter:
        net(torch.empty(1, channels, height, width, device="meta"))
    return counter.get_total_flops()


def describe(model: str, size: int) -> str:
    is_recipe = Path(model).suffix.lower() in (".yml", ".yaml")
    net = _from_options(Path(model)) if is_recipe else checkpoint.load(model)
    settings = checkpoint.read_settings(net.state_dict(), model)
    flops = count_flops(net.to("meta").eval(), net.in_chans, size, size)
    lines = {
        **settings,
        "parameters": f"{sum(p.numel() for p in net.parameters()):,}",
        "FLOPs": f"{flops / 1e9:,.1f} G for a {size}x{size} input (a multiply-add counts as two)",
    }
    return "\n".join(f"{name:<16}{value}" for name, value in lines.items())


def _from_options(path: Path) -> HAAT:
    opt = read_options(path, [])
    settings = opt.get("network_g")
    if not isinstance(settings, dict) or settings.pop("type", None) != "HAAT":
        raise UserError(f"{path}: network_g:type must be HAAT")
    try:
        return HAAT(**{"scale": opt.get("scale"), **settings})
    except (TypeError, ValueError) as error:
        raise UserError(f"{path}: network_g: {error}") from error
