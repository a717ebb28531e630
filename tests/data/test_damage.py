import dataclasses

import numpy as np
import pytest

from haat_arch.data.bicubic import shrink
from haat_arch.data.damage import Damage
from haat_arch.training.stream import seed_cpu
from tests.helpers import photo, psnr

NONE = {field.name: 0 for field in dataclasses.fields(Damage)}


@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize("harm", [name for name in NONE if name != "clean"])
def test_each_harm_counts_and_shifts_nothing(harm, scale):
    high = photo(32 * scale + 1, 40 * scale, 1)
    clean, moved = shrink(high, scale), shrink(np.roll(high, (scale - 1, scale - 1), (0, 1)), scale)
    for seed in range(8):
        seed_cpu(seed)
        low = Damage(**NONE | {harm: 1}).reduce(high, scale)
        assert low.shape == clean.shape and low.dtype == np.uint8
        assert max(psnr(low, moved), 20) < psnr(low, clean) < 70


def test_many_samples_have_no_damage_at_all():
    high = photo(32, 32, 1)
    seed_cpu(0)
    same = [np.array_equal(Damage().reduce(high, 2), shrink(high, 2)) for _ in range(300)]
    assert 0.25 < np.mean(same) < 0.45
