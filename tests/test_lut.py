import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from helpers import DATA, inputs, lut_table, normal, outputs, recipe
from tensoracle_cli import lut

TMAC = np.load(DATA / "tmac-tables.npz")
ACTIVATIONS = arrays(np.float32, (2, 128), elements=st.floats(-(2.0**60), 2.0**60, width=32))


def dense(weights, rows=-1):
    return recipe(
        f'model.output("y", layers.linear(model.input("x", "float32", ({rows}, {weights.shape[1]})), "fc"))',
        fc__weight=weights,
    )


@pytest.mark.parametrize("block", [32, 64, 256])
def test_the_tables_are_tmacs_bit_for_bit(block):
    tables = lut.make_tables(TMAC["x"], block=block)
    for found, name in zip(tables, ("qlut", "lut_scales", "lut_biases"), strict=True):
        expected = TMAC[f"{name}_a{block}"]
        assert found.dtype == expected.dtype and found.tobytes() == expected.tobytes(), name


@pytest.mark.parametrize("bits", [1, 2, 3, 4])
def test_the_products_are_tmacs_row_by_row(bits):
    found = lut.matmul(lut.make_tables(TMAC["x"]), lut.WeightCodes(*(TMAC[f"{part}_b{bits}"] for part in "qsz"), bits))
    for ours, theirs in zip(found, TMAC[f"y_b{bits}"], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-6 * np.abs(theirs).max())


@pytest.mark.parametrize(
    ("bits", "expected"),
    [
        (1, (0.365, 4.0e-5, 1.3e-2, 2.9e-5)),
        (2, (0.252, 5.6e-5, 1.6e-2, 2.9e-5)),
        (3, (0.0467, 6.2e-5, 1.7e-2, 2.9e-5)),
        (4, (0.0100, 6.2e-5, 1.7e-2, 2.9e-5)),
    ],
)
def test_the_errors_on_gaussian_data(bits, expected):
    assert lut_table.row(*lut_table.gaussian(), bits)[:4] == pytest.approx(expected, rel=0.1)


@given(ACTIVATIONS)
def test_a_table_is_antisymmetric(x):
    entries = lut.make_tables(x).entries
    np.testing.assert_array_equal(entries[..., ::-1], -entries)


@given(ACTIVATIONS)
def test_abs_then_sum_never_clips(x):
    assert np.abs(lut.make_tables(x, rounded=False).entries).max() < 127.001


def test_sum_then_abs_erases_a_quad_that_cancels():
    x = np.tile(np.float32([1, -1]), (1, 32))
    assert not lut.make_tables(x, rule="sum-then-abs").entries.any()
    assert lut.make_tables(x).scales == np.float32(4) / 127


@given(st.integers(0, 1000), st.integers(1, 4), st.sampled_from([32, 64, 128]))
def test_with_unrounded_tables_the_result_is_the_dequantized_product(seed, bits, block):
    x, codes = normal(3, 256, seed=seed), lut.quantize_weights(normal(5, 256, seed=seed) + seed % 3, bits)
    found = lut.matmul(lut.make_tables(x, block=block, rounded=False), codes)
    assert lut_table.nmse(found, np.float64(x) @ lut.dequantize(codes).T) < 1e-11


@pytest.mark.parametrize("bits", [1, 2, 3, 4])
def test_the_network_of_stock_layers_follows_the_formulas(cli, bits):
    x, weights = TMAC["x"], normal(24, 256)
    found = outputs(cli, *dense(weights), "-p", f"lut{bits}", *inputs(x=x))["y"]
    for ours, expected in zip(found, lut.matmul(lut.make_tables(x), lut.quantize_weights(weights, bits)), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("depth", [512, 200])
def test_weights_on_the_grid_show_the_tables_own_error_alone(cli, depth):
    codes = np.random.default_rng(0).integers(0, 16, (64, depth))
    codes[:, ::128], codes[:, 1::128] = 0, 15
    report = cli("check", *dense((codes - 8) / 16), "-p", "lut4", *inputs(x=normal(8, depth)), "--json").json
    row = report["precisions"]["lut4"]
    assert 1e-6 < row["predicted"]["y"]["relative_l2_error"] ** 2 < 2e-4
    assert any("padded" in note for note in row["notes"]) == (depth == 200)


def test_the_oracle_never_holds_the_gathered_tensor(cli):
    arguments = (*dense(normal(512, 512)), "-p", "lut4", *inputs(x=normal(256, 512)))
    gathered = 256 * 4 * 512 * 512
    tracemalloc.start()
    try:
        outputs(cli, *arguments)
        assert tracemalloc.get_traced_memory()[1] < gathered / 3
    finally:
        tracemalloc.stop()


def test_lookups_build_and_are_explained_like_any_precision(cli):
    source = (*dense(normal(8, 128), rows=2), "-p", "lut2")
    assert cli("build", *source, "--json").json["precision"] == "lut2"
    (layer,) = cli("explain", *source, "--json").json["layers"]
    assert layer["name"] == "fc" and 0.2 < layer["local_error"] < 0.9
