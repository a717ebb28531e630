"""Optimisers from torch and timm, by name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ..errors import UserError, hint

# torch's Muon takes matrices only; timm's gives the other weights to AdamW.
_NOT_FROM_TORCH = ("Muon", "Optimizer", "LBFGS", "SparseAdam")


def find_optimizer(name: Any, where: str = "type") -> Callable[..., torch.optim.Optimizer]:
    from_torch: dict[str, Any] = {
        key: value
        for key, value in vars(torch.optim).items()
        if inspect.isclass(value) and key not in _NOT_FROM_TORCH
    }
    if isinstance(name, str) and name in from_torch:
        return from_torch[name]
    import timm.optim  # slow, so only when needed

    from .muon import Muon

    if str(name).lower() == "muon":
        return Muon
    from_timm = timm.optim.list_optimizers(exclude_filters=["adahessian", "fused*", "bnb*"])
    if str(name).lower() not in from_timm:
        known = [*map(str, from_timm), *from_torch]
        raise UserError(f"{where}: '{name}' is no optimiser of torch or timm{hint(name, known)}")
    return timm.optim.get_optimizer_class(name.lower())


def build_optimizer(
    name: str, params: Iterable[nn.Parameter], networks: Iterable[nn.Module], **settings: Any
) -> torch.optim.Optimizer:
    make, params = find_optimizer(name), list(params)
    accepted = inspect.signature(make).parameters
    if name in ("Adam", "AdamW", "SGD") and not {"fused", "foreach"} & settings.keys():
        settings["fused"] = True
    if "betas" in settings:
        settings["betas"] = tuple(map(float, settings["betas"]))
    groups: list[Any] = params
    if "ns_steps" in accepted and not isinstance(params[0], dict):
        hidden = {id(weight) for network in networks for weight in _hidden_matrices(network)}
        groups = [
            {"params": [p for p in params if id(p) in hidden]},
            {"params": [p for p in params if id(p) not in hidden], "use_fallback": True},
        ]
    try:
        return make(groups, **settings)
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"optimiser {name}: {error}") from error


def _hidden_matrices(network: nn.Module) -> list[torch.Tensor]:
    """What Muon suits: the weights of all linear layers and convolutions but the outermost.

    A network can name those in `outer_layers()`. Otherwise they are its first and its last.
    """
    layers = [m for m in network.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    if callable(outer_layers := getattr(network, "outer_layers", None)):
        outer = [part for layer in outer_layers() for part in layer.modules()]
    else:
        outer = layers[:1] + layers[-1:]
    return [layer.weight for layer in layers if layer not in outer]
