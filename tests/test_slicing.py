"""`Tensor` is indexed as a NumPy array is."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import basic_indices

from helpers import inputs, line_of, normal, outputs, recipe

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


@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=40)
@given(index=basic_indices(X.shape, allow_newaxis=True))
def test_any_basic_index_gives_what_numpy_gives(cli, shape, index):
    assert_as_numpy(outputs(cli, *indexing(shape, [index]), *inputs(x=X)), [index])


@pytest.mark.parametrize("shape", SHAPES)
def test_the_usual_ones_build_and_export(cli, shape):
    source = indexing(shape, USUAL)
    cli("build", *source, "-p", "fp16")
    cli("export", *source, "-o", "model.onnx")
    assert_as_numpy(outputs(cli, "model.onnx", *inputs(x=X)), USUAL)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
def test_the_usual_ones_run(cli, shape):
    source = (*indexing(shape, USUAL)[:-1], "x=3x5x4" if -1 not in shape else "x=2x2x4:3x4x4:8x8x4")
    assert_as_numpy(outputs(cli, *source, *inputs(x=X), "--device", "gpu"), USUAL)


@pytest.mark.parametrize(
    ("index", "said"),
    [("3", "outside"), ("0, 0, 0, 0", "too many"), ("[0, 1]", "layers.take"), ("x", "layers.take"), ("::0", "step")],
)
def test_a_bad_index_is_named_at_its_line(cli, index, said):
    source = recipe(f'x = model.input("x", "float32", (3, 5, 4))\nmodel.output("y", x[{index}])')
    error = cli("inspect", *source, code=2).err
    assert said in error and f"recipe.py:{line_of('x[')}" in error
