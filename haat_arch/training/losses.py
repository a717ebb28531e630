"""A loss that weighs errors much as PSNR on Y does."""

from __future__ import annotations

from basicsr.utils.registry import LOSS_REGISTRY
from torch import Tensor, nn

from ..errors import UserError

SMOOTHING = 1e-5  # about one level, squared; it keeps the gradient of a perfect sample finite


@LOSS_REGISTRY.register()
class LumaRMSELoss(nn.Module):
    """Each sample's root mean square error, in which colour counts less than brightness.

    Squares within a sample make a network cautious where a pattern is ambiguous.
    The root keeps the hardest samples from outweighing the rest.
    """

    def __init__(self, loss_weight: float = 1.0, chroma_weight: float = 0.15) -> None:
        super().__init__()
        self.loss_weight, self.chroma_weight = loss_weight, chroma_weight

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        """RGB [B, 3, H, W], twice -> a scalar."""
        if output.shape[1] != 3:
            raise UserError(f"LumaRMSELoss needs RGB, but the data has {output.shape[1]} channels")
        error = output - target
        red, green, blue = error.split(1, dim=1)
        luma = 0.299 * red + 0.587 * green + 0.114 * blue
        chroma = error - luma
        squares = luma.square() + self.chroma_weight * chroma.square()
        return self.loss_weight * (squares.mean(dim=(1, 2, 3)) + SMOOTHING).sqrt().mean()
