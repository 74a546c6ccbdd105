"""Engines of attention that has to be rearranged for a build."""

import pytest

from helpers import outputs, relative_l2
from helpers.attention_builds import LIMITS


@pytest.mark.gpu
@pytest.mark.parametrize("precision", LIMITS)
def test_it_is_right_on_the_gpu(cli, source, data, precision):
    exact = outputs(cli, source, *data, "--device", "cpu")["y"]
    found = outputs(cli, source, *data, "-p", precision, "--device", "gpu")["y"]
    assert relative_l2(found, exact) < LIMITS[precision]
