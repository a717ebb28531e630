"""Open any network behind HAAT's interface: `upscale`, `in_chans`, and input of any size."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..checkpoint.blueprint import Blueprint, parameters_of
from ..checkpoint.files import PathLike
from ..checkpoint.loading import build, choose_blueprint
from ..checkpoint.weights import Weights, read_weights
from ..errors import UserError
from ..haat_arch import pad_to_multiple


class Model(NamedTuple):
    """A model as the command line gives it."""

    checkpoint: PathLike
    opt: Path | None = None
    imported: bool = False

    def blueprint(self, weights: Weights, **overrides: Any) -> Blueprint:
        return choose_blueprint(weights, self.opt, overrides, self.imported)

    def open(self, **overrides: Any) -> Any:
        weights = read_weights(self.checkpoint)
        blueprint = self.blueprint(weights, **overrides)
        return adapt(build(blueprint, weights), blueprint, weights.source)


def is_haat_like(net: nn.Module) -> bool:
    """True of subclasses and edited copies too."""
    return all(hasattr(net, name) for name in ("upscale", "in_chans", "grid_region", "groups"))


def adapt(net: nn.Module, blueprint: Blueprint, source: PathLike) -> Any:
    if is_haat_like(net):
        return net
    parameters = parameters_of(blueprint.maker)
    settings = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    settings |= blueprint.complete_arguments()
    scale = blueprint.scale or settings.get("upscale") or settings.get("scale")
    if not scale:
        raise UserError(
            f"{source}: the scale of {blueprint.name} is unknown; set the recipe's scale"
        )
    channels = settings.get("in_chans", settings.get("num_in_ch", 3))
    window = settings.get("window_size", 1)
    return Adapted(net, scale, channels, window if isinstance(window, int) else 1).eval()


class Adapted(nn.Module):
    """Another network, with its input padded to a multiple of its window as BasicSR does."""

    def __init__(self, net: nn.Module, upscale: int, in_chans: int, window_size: int) -> None:
        super().__init__()
        self.net, self.upscale, self.in_chans = net, upscale, in_chans
        self.window_size = window_size

    def forward(self, image: Tensor) -> Tensor:
        padded = pad_to_multiple(image, self.window_size)
        output = self.net(padded)
        if output.shape[2] != padded.shape[2] * self.upscale:
            found = output.shape[2] / padded.shape[2]
            raise UserError(f"the network enlarges by {found:g}, but its scale is {self.upscale}")
        height, width = image.shape[2] * self.upscale, image.shape[3] * self.upscale
        return output.narrow(2, 0, height).narrow(3, 0, width)
