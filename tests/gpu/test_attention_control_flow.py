"""Engines of attention beside loops and conditionals."""

import numpy as np
import pytest

from helpers import outputs, relative_l2, spawn
from helpers.attention_control_flow import LIMITS


@pytest.mark.gpu
@pytest.mark.parametrize("precision", LIMITS)
def test_it_is_right_on_the_gpu(cli, case, precision):
    source, data = case
    exact = outputs(cli, *source, *data, "--device", "cpu")["y"]
    spawn("run", *source, *data, "-p", precision, "--device", "gpu", "-o", "found.npy", timeout=60)
    assert relative_l2(np.load("found.npy"), exact) < LIMITS[precision]
