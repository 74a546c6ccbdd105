import math
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.numpy import save_file

from helpers import normal
from tensoracle_cli import InputError, compare_outputs
from tensoracle_cli.metrics import comparison, streaming
from tensoracle_cli.metrics.limits import Limit, Limits, load_limits
from tensoracle_cli.workflows.compare import compare


def pair(candidate, reference):
    for name, value in (("candidate", candidate), ("reference", reference)):
        with open(f"{name}.npz", "wb") as file:
            np.savez(file, **(value if isinstance(value, dict) else {"y": value}))
    return "compare", "candidate.npz", "reference.npz"


def test_with_no_limit_nothing_is_judged(cli):
    assert cli(*pair([1.0], [2.0]), "--json").json["passed"] is None
    assert "Nothing was judged" in cli(*pair([1.0], [2.0])).out


def test_the_table_shows_the_worst_element_and_a_tolerance_that_passes(cli):
    command = pair([[1, 2.5], [3, 4]], [[1, 2.0], [3, 4]])
    out = cli(*command, "--atol", 0.1, "--max-rel-l2", 0.01, "--min-cosine", 0.9999, code=1).out
    assert "worst at [0, 1]: candidate 2.5, reference 2" in out
    cli(*command, *out.split("would pass with ")[1].split("\n")[0].split())


def test_the_rule_is_atol_plus_rtol_times_the_reference():
    def outside(**limits):
        return compare_outputs([3.0], [2.0], **limits).outside_tolerance_count

    assert [outside(), outside(atol=1), outside(atol=0.99), outside(rtol=0.5), outside(rtol=0.4)] == [None, 0, 1, 0, 1]
    assert outside(atol=0.5, rtol=0.25) == 0


def test_zeros_give_finite_figures_or_none_and_no_warning():
    with warnings.catch_warnings(action="error"):
        tiny, zeros = compare_outputs([1e-7, 1], [0.0, 1], rtol=0.1), compare_outputs([0.0, 0], [0.0, 0])
        against_zero = compare_outputs([1.0], [0.0])
    assert (tiny.relative_l2_error, tiny.outside_tolerance_fraction) == (pytest.approx(1e-7), 0.5)
    assert (zeros.max_absolute_error, zeros.relative_l2_error, zeros.cosine_similarity) == (0, 0, None)
    assert (against_zero.relative_l2_error, against_zero.cosine_similarity) == (None, None)


@pytest.mark.parametrize("limit", [("--max-rel-l2", 1e9), ("--min-cosine", 0)])
def test_a_figure_with_no_meaning_meets_no_limit_unless_the_arrays_are_equal(cli, limit):
    cli(*pair([1.0], [0.0]), *limit, code=1)
    assert cli(*pair([0.0], [0.0]), *limit, "--json").json["passed"] is True


@pytest.mark.parametrize("limit", [("--atol", 1e9), ("--min-cosine", 0), ()])
@pytest.mark.parametrize(
    ("candidate", "reference", "said"),
    [
        ([np.nan, 1], [0.0, 1], "candidate has 1 non-finite"),
        ([np.inf], [np.inf], "reference has 1 non-finite"),
        ({"y": [1.0]}, {"y": [1.0], "z": [1.0]}, "missing"),
        ([], [], "empty"),
        (np.ones((2, 3)), np.ones((3, 2)), "2x3 and the reference 3x2"),
        (np.ones(4), np.ones((4, 1)), "4 and the reference 4x1"),
    ],
)
def test_these_never_pass(cli, candidate, reference, said, limit):
    assert said in cli(*pair(candidate, reference), *limit, code=1).out
    assert cli(*pair(candidate, reference), *limit, "--json", code=1).json["passed"] is False


@pytest.mark.parametrize("size", [1e200, 1e-200, 1e308])
def test_extreme_magnitudes_neither_overflow_nor_vanish(size):
    found = compare_outputs([size, -size], [size, size])
    assert found.relative_l2_error == pytest.approx(math.sqrt(2))
    assert found.cosine_similarity == pytest.approx(0)


def test_integers_are_exact(cli):
    large = compare_outputs(np.int64([2**53 + 1, 2**63 - 1]), np.int64([2**53, 2**63 - 1]))
    assert (large.mismatch_count, large.max_absolute_error, large.worst_candidate) == (1, 1, 2**53 + 1)
    assert compare_outputs(np.uint8([0]), np.uint8([255])).max_absolute_error == 255
    assert compare_outputs(np.uint64([2**64 - 1]), np.int64([-1])).max_absolute_error == 2.0**64
    assert compare_outputs(np.int64([2**53 + 1]), [2.0**53]).max_absolute_error == 1
    assert compare_outputs([True, False], [True, True]).mismatch_count == 1
    cli(*pair(np.int64([2**53 + 1]), np.int64([2**53])), "--rtol", 0.1, code=1)


def test_a_missing_file_is_not_a_failed_comparison(cli):
    np.save("a.npy", [1.0])
    assert "b.npy does not exist" in cli("compare", "a.npy", "b.npy", "--atol", 1, code=2).err


@pytest.mark.parametrize(
    "limit", [("--atol", -1), ("--rtol", "nan"), ("--max-rel-l2", "inf"), ("--min-cosine", 2), ("--atol", "x")]
)
def test_a_senseless_limit_is_a_usage_error(cli, limit):
    assert cli(*pair([1.0], [1.0]), *limit, "--json", code=2).json["error"]["exit_code"] == 2


def test_the_api_refuses_what_cannot_be_compared():
    for arguments, keywords in [(([1], [[1]]), {}), ((["a"], ["a"]), {}), (([1], [1]), {"atol": -1})]:
        with pytest.raises(InputError):
            compare_outputs(*arguments, **keywords)


def test_arrays_pair_by_name_and_single_ones_whatever_their_names(cli):
    assert cli(*pair({"a": [1.0]}, {"b": [1.0]}), "--atol", 0, "--json").json["passed"]
    report = cli(*pair({"b": [2.0], "a": [1.0], "c": [0.0]}, {"a": [1.0], "b": [2.0]}), "--atol", 0, "--json").json
    assert report["passed"] and report["not_compared"] == ["c"]


def test_bf16_safetensors_compare_by_value(cli):
    save_file({"y": np.array([1, -2], ml_dtypes.bfloat16)}, "a.safetensors")
    np.save("b.npy", [1.0, -2.0])
    assert list(cli("compare", "a.safetensors", "b.npy", "--atol", 0, "--json").json["outputs"]) == ["y"]


LAYOUT = st.tuples(
    st.sampled_from(["<f2", "<f4", ">f4", ">f8", "<i4", ">i8", "u1"]), st.sampled_from("CF"), st.integers(0, 2)
)


@given(arrays.array_shapes(min_dims=0, max_dims=4, max_side=7), LAYOUT, LAYOUT, st.integers(1, 50), st.integers(1, 50))
def test_streamed_figures_equal_a_plain_computation(monkeypatch, shape, ours, theirs, chunk, buffer):
    monkeypatch.setattr(comparison, "CHUNK", chunk)
    monkeypatch.setattr(streaming, "BUFFER", buffer)
    monkeypatch.setattr(streaming, "TILE_RUN", 1 + buffer % 7)
    values = []
    for seed, (dtype, order, container) in enumerate((ours, theirs)):
        values.append(np.asarray(1 + 4 * np.abs(normal(*shape, seed=seed))).astype(dtype, order=order))
        with open(f"{seed}.bin", "wb") as file:
            (np.save, np.savez, np.savez_compressed)[container](file, values[-1])
    (verdict,) = compare(Path("0.bin"), Path("1.bin"), Limits(flags=Limit(atol=0.5, rtol=0.25))).outputs.values()
    c, r = (value.astype(np.float64).ravel() for value in values)
    error, found = np.abs(c - r), verdict.comparison
    assert found.max_absolute_error == error.max()
    assert found.relative_l2_error == pytest.approx(np.linalg.norm(error) / np.linalg.norm(r), rel=1e-12)
    assert found.cosine_similarity == pytest.approx(c @ r / np.linalg.norm(c) / np.linalg.norm(r), rel=1e-12)
    assert found.outside_tolerance_count == (error > 0.5 + 0.25 * r).sum()
    assert found.worst_index == (np.unravel_index(error.argmax(), shape) if error.any() else None)
    in_memory = compare_outputs(*values)
    assert (in_memory.worst_index, in_memory.max_absolute_error) == (found.worst_index, found.max_absolute_error)


LIMITS = "# café\natol = 1\n[output.y]\nrtol = 0.5\n[precision.fp8]\natol = 2\n[precision.fp8.output.y]\natol = 3\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_most_specific_table_wins_however_the_file_was_saved(encoding, newline):
    Path("limits.toml").write_text(LIMITS, encoding, newline=newline)
    limits = load_limits(Path("limits.toml"), Limit())
    scopes = [("fp16", "z"), ("fp16", "y"), ("fp8", "z"), ("fp8", "y")]
    assert [limits.of(*scope) for scope in scopes] == [Limit(1), Limit(1, 0.5), Limit(2), Limit(3, 0.5)]
    assert load_limits(Path("limits.toml"), Limit(atol=0)).of("fp8", "y") == Limit(0, 0.5)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("atoll = 1", "max_rel_l2"),
        ("[output.reslt]\natol = 1", "outputs are: result"),
        ("[precision.fp9]\natol = 1", "fp32, fp16, bf16, int8, fp8"),
        ("[precision.fp8.output.a.b]\natol = 1", "Quote"),
        ("atol = true", "finite number"),
        ("atol = 0,01", "not valid TOML"),
        ("precision = 1", "must be a table"),
        ("atol = " + "[\n" * 5000, "nested too deeply"),
        ("a." * 5000 + "a = 1", "4096 characters"),
        ("#\n" * 600_000, "the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_in_a_limits_file_is_named(cli, linear, text, said):
    Path("limits.toml").write_text(text)
    assert said in cli("check", *linear, "--limits", "limits.toml", code=2).err


def test_limits_that_judge_nothing_are_not_a_pass(cli):
    Path("limits.toml").write_text("[precision.fp8]\natol = 2")
    command = (*pair([1.0], [2.0]), "--limits", "limits.toml")
    assert "--precision" in cli(*command, code=3).err
    assert cli(*command, "--precision", "fp8", "--json").json["passed"] is True
