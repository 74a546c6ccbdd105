"""The oracle's elementwise layers, where they do not call NumPy's function of the same name."""

from fractions import Fraction

import numpy as np

from tensoracle_cli.oracle.ops.pointwise import elementwise


def test_a_cube_is_the_float_nearest_to_the_exact_one():
    random = np.random.default_rng(0)
    bases = (random.standard_normal(2000) * 10.0 ** random.integers(-10, 10, 2000)).astype(np.float32)
    cubes = elementwise(bases, np.float32([3]), op="POW")
    assert cubes.dtype == np.float32
    assert cubes.tolist() == [np.float32(float(Fraction(base) ** 3)).item() for base in bases.tolist()]


def test_a_cube_keeps_signs_and_overflows_to_infinity():
    with np.errstate(over="ignore"):
        cubes = elementwise(np.float32([-0.0, -2, 1e20, -np.inf, np.nan]), np.float32([3]), op="POW")
    assert list(map(str, cubes)) == ["-0.0", "-8.0", "inf", "-inf", "nan"]
