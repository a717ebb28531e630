"""Load `path.pretrain_network_*` into any registered network, and log what happened."""

from __future__ import annotations

import re

from basicsr.utils import get_root_logger
from torch import nn

from ..checkpoint.blueprint import Blueprint
from ..checkpoint.fitting import fit_weights
from ..checkpoint.loading import require_own_class
from ..checkpoint.weights import read_weights


def load_weights(
    net: nn.Module, blueprint: Blueprint | None, path: str, key: str, strict: bool, rescale: bool
) -> None:
    weights, log = read_weights(path, prefer=key), get_root_logger()
    if strict and blueprint:
        require_own_class(weights, blueprint, ", or set path:strict_load_g to false")
    fit = fit_weights(net, weights, strict=strict, rescale=rescale)
    log.info(
        f"Loaded {len(fit.loaded)} of {len(fit.loaded) + len(fit.new)} tensors from {path} "
        f"[{weights.container}]; new: {_layers(fit.new, fit.loaded) or 'none'}"
    )
    if fit.unused:
        log.warning(f"{path}: not used: {_layers(fit.unused, fit.loaded)}")
    for conflict in fit.conflicts:
        log.warning(f"{path}: {conflict}")


def _layers(keys: list[str], loaded: list[str]) -> str:
    """Name each weight by the largest layer around it of which nothing was loaded."""
    shared = {key[: dot.start()] for key in loaded for dot in re.finditer(r"\.", key)}
    names = []
    for key in keys:
        around = [key[: dot.start()] for dot in re.finditer(r"\.|$", key)]
        names.append(next((name for name in around if name not in shared), key))
    return ", ".join(dict.fromkeys(names))
