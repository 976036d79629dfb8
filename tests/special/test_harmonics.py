import numpy as np
import pytest
from scipy import special

import gradatim as gd


def test_they_are_the_real_spherical_harmonics_times_a_power_of_the_length(rng):
    vectors = rng.normal(size=(2, 4, 3))
    x, y, z = np.moveaxis(vectors, -1, 0)
    r, expected = np.linalg.norm(vectors, axis=-1), []
    for degree in range(9):
        for m in range(-degree, degree + 1):
            ratio = special.factorial(degree - abs(m)) / special.factorial(degree + abs(m))
            norm = np.sqrt((2 * degree + 1) / (4 * np.pi) * ratio * (2 if m else 1))
            wave = (np.sin if m < 0 else np.cos)(abs(m) * np.arctan2(y, x))
            legendre = (-1) ** m * special.lpmv(abs(m), degree, z / r)
            expected.append(r**degree * norm * legendre * wave)
    got = gd.special.solid_harmonics(8, vectors)
    np.testing.assert_allclose(got, np.stack(expected, axis=-1), rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize(
    ("l_max", "shape", "message"), [(-1, 3, "from 0 to"), (41, 3, "from 0 to"), (2, 2, "last axis")]
)
def test_bad_arguments_are_named(l_max, shape, message):
    with pytest.raises(ValueError, match=message):
        gd.special.solid_harmonics(l_max, np.ones(shape))
