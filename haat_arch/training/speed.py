"""Make a model's networks faster in training: bf16, compilation, kernels and recomputation."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from basicsr.utils import get_root_logger
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .. import kernels
from ..devices import free_memory, has_fast_bf16
from .model import ManagedModel

KEPT_BYTES = 450  # for the backward pass on a CPU, for each number in the groups' maps


def tune(model: ManagedModel) -> bool:
    """Apply the recipe's settings, and say what they are. Returns whether anything compiles."""
    run, log, generator = model.run, get_root_logger(), model.generators()["params"]
    train, modern = run.recipe.train, has_fast_bf16(run.device)
    can_compile = modern and run.device.type == "cuda" and bool(importlib.util.find_spec("triton"))
    bf16 = modern if train.bf16 == "auto" else train.bf16
    compiled = (can_compile if train.compile == "auto" else train.compile) or train.cuda_graphs

    if train.triton:
        kernels.enable(generator)
    if compiled:
        compile_blocks(generator, train.cuda_graphs)
    if bf16:
        for net in model.networks:
            net.forward = functools.partial(_in_bf16, net, net.forward, run.device)
    precision = "bf16" if bf16 else "fp32"
    log.info(f"Steps run on {run.device} in {precision}" + (", compiled" if compiled else ""))
    if _is_short_of_memory(model, generator):
        generator.use_checkpoint = True  # type: ignore[assignment]
        log.info("Memory is short, so each group is recomputed in the backward pass")
    return compiled


def compile_blocks(net: nn.Module, cuda_graphs: bool = False, **settings: Any) -> None:
    """Blocks of one kind share their compiled code. Another network is compiled whole."""
    groups: Any = getattr(net, "groups", ())
    blocks = [block for group in groups for block in group.children()]
    for block in blocks or [net]:
        block.compile(mode="reduce-overhead" if cuda_graphs else None, **settings)


def _in_bf16(
    net: nn.Module, forward: Callable, device: torch.device, *inputs: Any, **keywords: Any
) -> Any:
    """Only the network is cast: losses see fp32, and so does validation."""
    with torch.autocast(device.type, torch.bfloat16, enabled=net.training):
        output = forward(*inputs, **keywords)
    return tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, output)


def _is_short_of_memory(model: ManagedModel, net: Any) -> bool:
    """On a CPU, where running out ends the process without a word."""
    run = model.run
    if (
        run.device.type != "cpu"
        or getattr(net, "use_checkpoint", True)
        or not hasattr(net, "groups")
    ):
        return False
    side = run.recipe.datasets["train"].gt_size // run.recipe.general.scale
    numbers = run.batch.at_a_time * side**2 * net.embed_dim * len(net.groups)
    return KEPT_BYTES * numbers * run.world.size > free_memory(run.device) / 2
