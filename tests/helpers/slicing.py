"""Recipes that index a tensor."""

import numpy as np

from helpers import normal, recipe

X = normal(3, 5, 4)
SHAPES = [(3, 5, 4), (-1, -1, 4)]
USUAL = (
    np.s_[:, 0],
    np.s_[:, -1],
    np.s_[..., :2],
    np.s_[:, -3:, 2:],
    np.s_[:, None, ::2],
    np.s_[1:-1, ::-1],
    np.s_[0, 1:99],
)


def indexing(shape, indices):
    lines = (f'model.output("y{at}", x[{index!r}] * 2)' for at, index in enumerate(indices))
    return *recipe("\n".join([f'x = model.input("x", "float32", {shape})', *lines])), "--shape", "x=3x5x4"


def assert_as_numpy(found, indices):
    for at, index in enumerate(indices):
        np.testing.assert_array_equal(found[f"y{at}"], X[index] * 2, strict=True)
