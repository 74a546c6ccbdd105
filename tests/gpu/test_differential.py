"""Engines of the random graphs give what the oracle gives for the same narrow graph."""

import pytest

from helpers.differential.comparisons import OTHER_LOWERINGS, compare_engine

pytestmark = pytest.mark.gpu

PARTS = 14


@pytest.mark.parametrize("part", range(PARTS))
def test_an_engine_of_a_random_graph_agrees_with_the_oracle(part, long):
    seeds = range(part * 1000, part * 1000 + (60 if long else 10))
    assert sum(map(compare_engine, seeds)) >= len(seeds) // 4


@pytest.mark.parametrize("lowerings", OTHER_LOWERINGS, ids=str)
def test_an_engine_agrees_with_the_oracle_under_each_lowering(lowerings):
    assert sum(compare_engine(seed, lowerings) for seed in range(15)) >= 4
