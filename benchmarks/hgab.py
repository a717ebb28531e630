"""Another start and other rates for the HGAB, for `basicsr train --import benchmarks/hgab.py`."""

from __future__ import annotations

from typing import Any

import torch
from basicsr.models.sr_model import SRModel
from basicsr.utils.registry import ARCH_REGISTRY, MODEL_REGISTRY

from haat_arch import HAAT


@ARCH_REGISTRY.register()
class LoudHAAT(HAAT):
    """At the start, the attentions outweigh channel attention in equation 7's sum."""

    @torch.no_grad()
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        for name, weight in self.named_parameters():
            if name.endswith("_msa.proj.weight"):
                weight.mul_(4)
            if name.endswith("ca.excite.bias"):
                weight.fill_(-3)


@MODEL_REGISTRY.register()
class EagerAttentionModel(SRModel):
    """The HGAB's attentions learn at three times the rate."""

    def setup_optimizers(self) -> None:
        super().setup_optimizers()
        eager = {weight for name, weight in self.net_g.named_parameters() if "_msa." in name}
        for group in list(self.optimizer_g.param_groups):
            moved = [weight for weight in group["params"] if weight in eager]
            group["params"] = [weight for weight in group["params"] if weight not in eager]
            self.optimizer_g.add_param_group(group | {"params": moved, "lr": 3 * group["lr"]})
