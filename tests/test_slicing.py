"""`Tensor` is indexed as a NumPy array is."""

import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import basic_indices

from helpers import inputs, line_of, outputs, recipe
from helpers.slicing import SHAPES, USUAL, X, assert_as_numpy, indexing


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


@pytest.mark.parametrize(
    ("index", "said"),
    [("3", "outside"), ("0, 0, 0, 0", "too many"), ("[0, 1]", "layers.take"), ("x", "layers.take"), ("::0", "step")],
)
def test_a_bad_index_is_named_at_its_line(cli, index, said):
    source = recipe(f'x = model.input("x", "float32", (3, 5, 4))\nmodel.output("y", x[{index}])')
    error = cli("inspect", *source, code=2).err
    assert said in error and f"recipe.py:{line_of('x[')}" in error
