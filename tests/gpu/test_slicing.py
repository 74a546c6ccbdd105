"""Indexing on a GPU."""

import pytest

from helpers import inputs, outputs
from helpers.slicing import SHAPES, USUAL, X, assert_as_numpy, indexing


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
def test_the_usual_ones_run(cli, shape):
    source = (*indexing(shape, USUAL)[:-1], "x=3x5x4" if -1 not in shape else "x=2x2x4:3x4x4:8x8x4")
    assert_as_numpy(outputs(cli, *source, *inputs(x=X), "--device", "gpu"), USUAL)
