import math
from fractions import Fraction

import numpy as np
import pytest
from basicsr.utils.matlab_functions import imresize

from haat_arch.data.bicubic import shrink
from tests.helpers import photo


def shrink_rows(image, scale):
    """MATLAB's imresize along one axis, in exact arithmetic."""

    def cubic(x):
        if x <= 1:
            return (3 * x**3 - 5 * x**2 + 2) / 2
        return (-(x**3) + 5 * x**2 - 8 * x + 4) / 2 if x < 2 else 0

    mirrored, rows = [*image, *image[::-1]], []
    for out in range(len(image) // scale):
        centre = Fraction(2 * out + 1, 2) * scale - Fraction(1, 2)
        taps = range(math.floor(centre) - 2 * scale, math.ceil(centre) + 2 * scale)
        total = sum(
            mirrored[i % len(mirrored)].astype(object) * cubic(abs(i - centre) / scale)
            for i in taps
        )
        rows.append((total / scale + Fraction(1, 2)) // 1)
    return np.array(rows).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("scale", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("seed", range(3))
def test_equals_exact_arithmetic(scale, seed):
    random = np.random.default_rng(seed)
    height, width = random.integers(scale, 4 * scale + 4, 2)
    image = random.choice(np.uint8([0, 1, 128, 254, 255]), (height, width, 3))
    rows = shrink_rows(image[: height // scale * scale, : width // scale * scale], scale)
    assert np.array_equal(
        shrink(image, scale), shrink_rows(rows.swapaxes(0, 1), scale).swapaxes(0, 1)
    )


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_is_basicsrs_resize_but_for_the_rounding(scale):
    image = photo() // 2 + 64
    assert np.abs(shrink(image, scale) - imresize(image / 1.0, 1 / scale)).max() < 1.2
