"""Make a model's networks faster in training: bf16, compilation, kernels and recomputation."""

from __future__ import annotations

import importlib.util
from typing import Any

from basicsr.utils import get_root_logger

from .. import kernels
from ..devices import free_memory, has_fast_bf16
from ..tuning import compile_blocks, use_bf16
from .model import ManagedModel

KEPT_BYTES = 550  # for the backward pass on a CPU, for each number in the groups' maps


def tune(model: ManagedModel) -> bool:
    """Apply the recipe's settings, and say what they are. Returns whether anything compiles."""
    run, log, generator = model.run, get_root_logger(), model.generators()["params"]
    train, modern = run.recipe.train, has_fast_bf16(run.device)
    can_compile = modern and run.device.type == "cuda" and bool(importlib.util.find_spec("triton"))
    bf16 = modern if train.bf16 == "auto" else train.bf16
    compiled = (can_compile if train.compile == "auto" else train.compile) or train.cuda_graphs

    if _is_short_of_memory(model, generator):
        generator.use_checkpoint = True  # type: ignore[assignment]
        log.info("Memory is short, so each group is recomputed in the backward pass")
    if train.triton:
        kernels.enable(generator)
    if compiled:
        compile_blocks(generator, train.cuda_graphs)
    if bf16:
        for net in model.networks:
            use_bf16(net, run.device, cast_together=run.device.type == "cuda" and not compiled)
    precision = "bf16" if bf16 else "fp32"
    log.info(f"Steps run on {run.device} in {precision}" + (", compiled" if compiled else ""))
    return compiled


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
