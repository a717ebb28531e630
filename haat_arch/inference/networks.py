"""Open any network behind HAAT's interface: `upscale`, `in_chans`, and input of any size."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ..checkpoint.blueprint import Blueprint, parameters_of
from ..checkpoint.drct import is_drct
from ..checkpoint.files import PathLike
from ..checkpoint.loading import build, choose_blueprint
from ..checkpoint.settings import is_haat
from ..checkpoint.weights import Weights, read_weights
from ..errors import UserError, first_line, require_extra


class Model(NamedTuple):
    """A model as the command line gives it."""

    checkpoint: PathLike
    opt: Path | None = None
    imported: bool = False  # --import was given for it

    def blueprint(self, weights: Weights, **overrides: Any) -> Blueprint:
        return choose_blueprint(weights, self.opt, overrides, self.imported)

    def is_for_spandrel(self, weights: Weights) -> bool:
        is_ours = is_haat(weights.state) or is_drct(weights.state) or weights.of_another_class
        return not (is_ours or self.opt or self.imported)

    def open(self, **overrides: Any) -> Any:
        weights = read_weights(self.checkpoint)
        if self.is_for_spandrel(weights):
            if overrides:
                raise UserError(f"{weights.source}: only a HAAT has {', '.join(overrides)}")
            return SpandrelNetwork(weights).eval()
        try:
            blueprint = self.blueprint(weights, **overrides)
            return adapt(build(blueprint, weights), blueprint)
        except UserError:
            if is_drct(weights.state) and not (overrides or self.opt or self.imported):
                with contextlib.suppress(UserError):  # DRCT has variants that HAAT does not cover
                    return SpandrelNetwork(weights).eval()
            raise


def adapt(net: nn.Module, blueprint: Blueprint | None = None) -> Any:
    """The network itself if it is a HAAT, a subclass or an edited copy, and otherwise a wrapper."""
    if all(hasattr(net, name) for name in ("upscale", "in_chans", "window_size")):
        return net
    settings = dict(vars(net))
    if blueprint:
        parameters = parameters_of(blueprint.maker)
        settings |= {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        settings |= blueprint.complete_arguments()
        settings["upscale"] = blueprint.scale or settings.get("upscale")
    scale = settings.get("upscale") or settings.get("scale")
    if not isinstance(scale, int):
        raise UserError(f"the scale of {type(net).__name__} is unknown; give a recipe that has it")
    channels = settings.get("in_chans", settings.get("num_in_ch", 3))
    window = settings.get("window_size", 1)
    adapted = Adapted(net, scale, channels, window if isinstance(window, int) else 1)
    return adapted.train(net.training)


class Adapted(nn.Module):
    """Another network, with its input padded to a multiple of its window as BasicSR does."""

    def __init__(self, net: nn.Module, upscale: int, in_chans: int, window_size: int) -> None:
        super().__init__()
        self.net, self.upscale, self.in_chans = net, upscale, in_chans
        self.window_size, self.name = window_size, type(net).__name__

    def padding(self, height: int, width: int) -> tuple[int, int]:
        return -height % self.window_size, -width % self.window_size

    def run(self, image: Tensor) -> Tensor:
        return self.net(image)

    def forward(self, image: Tensor) -> Tensor:
        height, width = image.shape[2:]
        below, right = self.padding(height, width)
        mirrored = min(below, height - 1), min(right, width - 1)
        padded = F.pad(image, (0, mirrored[1], 0, mirrored[0]), "reflect")
        padded = F.pad(padded, (0, right - mirrored[1], 0, below - mirrored[0]), "replicate")
        output = self.run(padded.contiguous())
        if output.shape[2] != padded.shape[2] * self.upscale:
            found = output.shape[2] / padded.shape[2]
            raise UserError(f"{self.name} enlarges by {found:g}, but its scale is {self.upscale}")
        return output[:, :, : height * self.upscale, : width * self.upscale]


class SpandrelNetwork(Adapted):
    """A network that spandrel recognises, with spandrel's rules for its size.

    Calling spandrel's descriptor instead would switch gradients off.
    """

    def __init__(self, weights: Weights) -> None:
        try:
            require_extra("spandrel")
        except UserError as error:
            raise UserError(
                f"{weights.source} is no HAAT or DRCT checkpoint, and {error}"
            ) from error
        import spandrel

        try:
            found = spandrel.ModelLoader().load_from_state_dict(dict(weights.state))
        except Exception as error:  # each architecture has its own ways to fail
            reason = "" if isinstance(error, spandrel.UnsupportedModelError) else f" ({error!r})"
            raise UserError(
                f"{weights.source}: not a HAAT or DRCT checkpoint, nor one that spandrel can load"
                f"{first_line(reason) if reason else ''}; give its recipe with --opt"
            ) from error
        is_plain = isinstance(found, spandrel.ImageModelDescriptor)
        if not is_plain or found.input_channels != found.output_channels:
            raise UserError(f"{weights.source}: it does not turn a picture into one of its kind")
        window = getattr(found.model, "window_size", None)
        window = window if isinstance(window, int) else found.size_requirements.multiple_of
        super().__init__(found.model, found.scale, found.input_channels, window)
        self.name, self.supports_bf16 = found.architecture.name, found.supports_bfloat16
        self.sizes, self.call = found.size_requirements, found._call_fn

    def padding(self, height: int, width: int) -> tuple[int, int]:
        right, below = self.sizes.get_padding(width, height)
        return below, right

    def run(self, image: Tensor) -> Tensor:
        return self.call(self.net, image)
