"""Decide which network a checkpoint belongs to, and build it."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import nn

from ..errors import UserError
from .blueprint import Blueprint
from .drct import from_drct, is_drct
from .files import PathLike
from .fitting import fit_weights
from .settings import read_settings
from .weights import SETTINGS_KEY, Weights, read_weights


def load(
    path: PathLike,
    *,
    device: str | torch.device = "cpu",
    opt: PathLike | None = None,
    **overrides: Any,
) -> Any:
    """Build the network that a HAAT or DRCT checkpoint describes, in eval mode.

    `path` is a file or a bundled name. EMA weights are preferred. `overrides` are constructor
    arguments that no weight depends on, such as `grid_region`; `hgab=True` adds identity HGABs.
    With `opt`, the network is that option file's `network_g`. A checkpoint that our trainer wrote
    for another class gives that class, which must have been registered.
    """
    weights = read_weights(path)
    return build(choose_blueprint(weights, opt, overrides), weights).to(device)


def choose_blueprint(
    weights: Weights,
    opt: PathLike | None = None,
    overrides: dict[str, Any] | None = None,
    imported: bool = False,
) -> Blueprint:
    """The option file's network, else the one that the checkpoint names, else the stock one.

    With `imported`, a user's class that is registered as HAAT takes the stock one's place.
    """
    overrides = dict(overrides or {})
    if "scale" in overrides:
        overrides["upscale"] = overrides.pop("scale")
    if opt is not None:
        blueprint = Blueprint.from_recipe(opt)
        # Naming another type than the checkpoint's is asking for it.
        if weights.network and weights.network.name == blueprint.name:
            require_own_class(weights, blueprint)
    elif weights.network:
        blueprint = weights.network
        require_own_class(weights, blueprint)
    else:
        blueprint = Blueprint("HAAT", {}, registered=imported)
        if imported and blueprint.is_stock:
            raise UserError(f"{weights.source} names none of the imported networks; add --opt FILE")
        require_own_class(weights, blueprint)
        blueprint = dataclasses.replace(blueprint, arguments=_own_settings(weights, overrides))
    arguments = {**blueprint.arguments, **overrides}
    if "upscale" in overrides:
        arguments.pop("scale", None)
    scale = overrides.get("upscale", blueprint.scale)
    return dataclasses.replace(blueprint, arguments=arguments, scale=scale)


def require_own_class(weights: Weights, blueprint: Blueprint, otherwise: str = "") -> None:
    """The stock network may take another class's weights whole, and compute something else."""
    try:
        is_stock = blueprint.is_stock
    except UserError as error:
        raise UserError(f"{weights.source}: {error}") from error
    if weights.of_another_class and is_stock:
        name = weights.network.name if weights.network else "HAAT"
        whose = "an edited HAAT" if name == "HAAT" else name
        raise UserError(
            f"{weights.source} was trained as {whose}, not as the stock network: "
            f"pass the file that defines it with --import{otherwise}"
        )


def build(blueprint: Blueprint, weights: Weights, *, rescale: bool = False) -> nn.Module:
    """The network with its weights. With `rescale`, the scale may differ from the weights'."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # new layers are the same each time
        net = blueprint.build(weights.source)
    fit_weights(net, weights, rescale=rescale)
    return net.eval()


def _own_settings(weights: Weights, overrides: dict[str, Any]) -> dict[str, Any]:
    settings = read_settings(from_drct(weights.state), weights.source)
    if SETTINGS_KEY not in weights.state and not is_drct(weights.state):
        needed = ["img_range", "bicubic_skip"]
        if "grid" in settings.get("branches", ()):
            needed.append("grid_interval")
        if unknown := [name for name in needed if name not in overrides]:
            raise UserError(
                f"{weights.source}: without {SETTINGS_KEY}, the weights do not tell "
                f"{', '.join(unknown)}; pass the recipe with --opt, or these as keywords to load()"
            )
    return settings
