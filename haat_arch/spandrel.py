"""Let spandrel, and the tools built on it, open HAAT checkpoints."""

from __future__ import annotations

from typing import Any

from .checkpoint.loading import build, choose_blueprint
from .checkpoint.settings import is_haat
from .checkpoint.weights import State, Weights
from .errors import require_extra


def install(*, ignore_duplicates: bool = True) -> list[Any]:
    """Add HAAT to spandrel's main registry, and return what was added."""
    require_extra("spandrel")
    import spandrel

    class HAATArch(spandrel.Architecture):
        def __init__(self) -> None:
            super().__init__(id="HAAT", detect=is_haat)

        def load(self, state_dict: State) -> spandrel.ImageModelDescriptor:
            weights = Weights(state_dict, "the state dict")
            net: Any = build(choose_blueprint(weights), weights)
            return spandrel.ImageModelDescriptor(
                net,
                net.state_dict(),
                architecture=self,
                purpose="SR" if net.upscale > 1 else "Restoration",
                tags=[f"{len(net.groups)}groups", f"{net.embed_dim}dim", f"w{net.window_size}"],
                supports_half=False,  # trained weights of this family overflow fp16
                supports_bfloat16=True,
                scale=net.upscale,
                input_channels=net.in_chans,
                output_channels=net.in_chans,
                size_requirements=spandrel.SizeRequirements(),  # it pads and crops by itself
                tiling=spandrel.ModelTiling.SUPPORTED,
            )

    support = spandrel.ArchSupport.from_architecture(HAATArch())
    return spandrel.MAIN_REGISTRY.add(support, ignore_duplicates=ignore_duplicates)
