"""When a search may take a plan's time from an earlier one."""

import pytest

from helpers.searches import model, reference_of
from tensoracle_cli.search.known_times import KnownTimes, Times


@pytest.mark.parametrize(("largest", "expected"), [(4, 2), (4.04, 2.02), (3.96, 1.98), (2, None), (4.2, None)])
def test_an_earlier_time_serves_only_while_the_largest_batch_takes_as_long(largest, expected):
    assert Times(typical=2, largest=4).typical_given(largest) == pytest.approx(expected)


def test_a_time_is_known_only_of_the_same_plan_on_the_same_batches(cli):
    fp32 = reference_of(model())
    traffic = list(fp32.batches())
    KnownTimes(fp32, traffic).add("a plan", Times(2, 4))
    assert KnownTimes(fp32, traffic).of("a plan") == Times(2, 4)
    assert KnownTimes(fp32, traffic).of("another plan") is None
    assert KnownTimes(fp32, traffic[1:]).of("a plan") is None
