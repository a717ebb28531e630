"""LumaRMSELoss, against BasicSR's own Y."""

import numpy as np
import pytest
import torch
from basicsr.utils import rgb2ycbcr

from haat_arch.errors import UserError
from haat_arch.training.losses import SMOOTHING, LumaRMSELoss


def pair(seed=0):
    """Two batches, whose samples differ by very unequal amounts."""
    torch.manual_seed(seed)
    target = torch.rand(3, 3, 6, 5)
    return target + torch.randn_like(target) * torch.logspace(-3, -1, 3).view(3, 1, 1, 1), target


def full_range_y(image):
    return (rgb2ycbcr(image.permute(1, 2, 0).numpy(), y_only=True) * 255 - 16) / 219


@pytest.mark.parametrize("seed", range(3))
def test_without_chroma_it_is_the_mean_rmse_of_y(seed):
    output, target = pair(seed)
    errors = [full_range_y(a) - full_range_y(b) for a, b in zip(output, target, strict=True)]
    wanted = np.mean([np.sqrt(np.mean(error**2) + SMOOTHING) for error in errors])
    loss = LumaRMSELoss(loss_weight=2, chroma_weight=0)(output, target)
    assert loss.item() == pytest.approx(2 * wanted, rel=1e-4)


def test_an_error_of_colour_alone_counts_by_its_weight():
    tint = torch.tensor([0.587, -0.299, 0]).view(1, 3, 1, 1)
    loss = LumaRMSELoss(chroma_weight=0.25)(tint, torch.zeros_like(tint))
    assert loss.item() == pytest.approx(0.5 * tint.square().mean().sqrt().item(), rel=1e-3)


def test_a_batch_may_be_split_for_accumulation():
    (output, target), loss = pair(), LumaRMSELoss()
    parts = map(loss, output.split(1), target.split(1))
    torch.testing.assert_close(sum(parts) / 3, loss(output, target))


def test_a_perfect_sample_has_no_gradient():
    output = torch.rand(1, 3, 4, 4, requires_grad=True)
    LumaRMSELoss()(output, output.detach()).backward()
    assert not output.grad.any()


def test_other_channels_are_refused():
    with pytest.raises(UserError, match=r"needs RGB.* 4 channels"):
        LumaRMSELoss()(torch.zeros(1, 4, 2, 2), torch.zeros(1, 4, 2, 2))
