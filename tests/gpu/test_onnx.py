"""An ONNX file whose shapes depend on an input's values, on a GPU."""

import numpy as np
import pytest

from helpers import inputs, normal, onnx_model
from helpers.onnx_models import SLICE


@pytest.mark.gpu
def test_that_plan_runs_for_each_of_them(cli):
    arguments = (onnx_model(SLICE, start=[0]), "--values", "end=1:16:32")
    cli("build", *arguments)
    for end in (1, 20, 32):
        line = ("run", *arguments, *inputs(x=normal(32), end=[end]), "--device", "gpu", "-o", "y.npy", "--json")
        assert cli(*line).json["cache"] == "hit" and np.array_equal(np.load("y.npy"), 2 * normal(32)[:end])
