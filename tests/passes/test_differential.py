"""No pass changes what a graph computes. `--long` takes 2,000 graphs, and exports each at every opset."""

from collections import Counter

import pytest

from helpers.differential.comparisons import OPSETS, OTHER_LOWERINGS, compare_graph
from tensoracle_cli.quantization import pipeline

PARTS = 4


@pytest.mark.parametrize("part", range(PARTS))
def test_each_pass_keeps_the_function_and_each_export_agrees_with_onnxruntime(part, long):
    done = Counter()
    for seed in range(part, 2000 if long else 320, PARTS):
        done += compare_graph(seed, OPSETS if long else [OPSETS[seed % len(OPSETS)]])
    passes = [each.__name__ for each in (*pipeline.FUSIONS, *pipeline.PASSES)]
    passes.remove("place_pairs")  # It only quantizes.
    passes.remove("write_out_softmax")  # See the next test.
    passes += ["skip_unused_rows", "with_buildable_attention"]
    exports = [*(f"export at opset {opset}" for opset in OPSETS), "fp16 export"]
    assert [name for name in (*passes, *exports) if not done[name]] == []


@pytest.mark.parametrize("lowerings", OTHER_LOWERINGS, ids=str)
def test_each_lowering_keeps_the_function(lowerings, long):
    done = Counter()
    for seed in range(600 if long else 50):
        done += compare_graph(seed, [OPSETS[seed % len(OPSETS)]] if long else [], lowerings)
    assert done["another graph than the default's"]
