"""Sharing the machine with side builds. The builds themselves need a GPU, and are tested with `optimize` there."""

import os

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from tensoracle_cli.plans.prebuilding import leaving_cores_to


def threads():
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


@pytest.mark.parametrize(("before", "builders", "expected"), [(8, 12, 4), (2, 12, 2), (8, 0, 8), (8, 16, 1)])
def test_numpy_keeps_to_the_cores_that_the_builders_leave_and_never_gains_any(monkeypatch, before, builders, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    with threadpool_limits(before, "blas"):
        with leaving_cores_to(builders):
            assert threads() == {expected}
            assert np.eye(2) @ np.ones(2) @ np.ones(2) == 2
        assert threads() == {before}
