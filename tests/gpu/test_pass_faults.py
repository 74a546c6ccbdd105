"""Engines of masked attention."""

import pytest

from helpers.masked_attention import BOUNDS, MASKED, notes_of_a_check


@pytest.mark.gpu
@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("name", MASKED)
def test_an_engine_of_masked_attention_is_fp32s_within_rounding(cli, name, precision):
    assert notes_of_a_check(cli, name, precision, "gpu") == []
