"""A plan of several profiles, with padding, on the GPU."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from helpers import normal
from helpers.padded_batches import BERT, MASKS, SKIP, write_samples
from helpers.ragged_batches import FORMS, require_like_the_reference
from tensoracle_cli import EngineBuild, layers, open_engine
from tensoracle_cli.engine.contexts import Kernels

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("form", FORMS)
def test_the_oracle_and_the_engine_give_the_plain_references_outputs_on_ragged_batches(cli, form):
    require_like_the_reference(cli, form, ["cpu", "gpu"])


def test_each_batch_is_padded_up_to_a_profile_and_cut_back(cli):
    cli("example", "bert", ".")
    Path("samples").mkdir()
    for length in (3, 12, 8, 9, 5):
        batch = {name: each[: length % 4 + 1, :length] for name, each in np.load("inputs.npz").items()}
        np.savez(f"samples/{length}.npz", **batch)
    shapes = ("--axis", "batch=2,4", "--axis", "length=8,16", "--pad", "length", "--pad", "batch")
    cli("check", *BERT, *shapes, "--samples", "samples", "-p", "fp16", "--max-rel-l2", 0.01, "--device", "gpu")
    cli("run", *BERT, "--samples", "samples", "--device", "cpu", "-o", "expected")
    cli("build", *BERT, *shapes, "-o", "model.plan")
    shutil.rmtree("cache")
    cli("run", "model.plan", "--samples", "samples", "-o", "found")
    assert cli("compare", "found", "expected", "--max-rel-l2", 1e-4, "--json").json["passed"] is True


@pytest.mark.parametrize("sizes", [(), ("--axis", "tokens=8,16,64", "--axis", "length=8,16", "--pad", "length")])
def test_an_engine_that_skips_padding_takes_every_kind_of_it(cli, sizes):
    cli("example", "bert", ".")
    samples = write_samples()
    limits = ("-p", "fp32", "-p", "fp16", "-p", "int8row-fp16", "--max-rel-l2", 0.04, "--device", "gpu")
    cli("check", *BERT, *SKIP, *sizes, *samples, *limits)
    cli("run", *BERT, *SKIP, *samples, "--device", "cpu", "-o", "expected")
    cli("run", *BERT, *SKIP, *sizes, *samples, "--device", "gpu", "-o", "found")
    cli("compare", "found", "expected", "--atol", 1e-4)
    result = cli("bench", *BERT, *SKIP, *sizes, *samples, "-p", "fp16", "--iterations", 12, "--layers", "--json").json
    assert result["batches"] == len(MASKS) and result["precisions"]["fp16"]["relative_l2_error"] < 0.01


def tanh_engine(rows):
    def define(network):
        model = layers.Model(network)
        model.output("y", layers.tanh(model.input("x", "float32", ("rows", 16))))

    return open_engine(define, EngineBuild(), name="tanh", graph_version=1, axes={"rows": rows})


def test_a_later_profile_starts_with_the_kernels_of_the_first():
    """Every context starts on the first profile, so it would compile those again."""
    with tanh_engine("2,4") as engine:
        plan = engine.loaded
        if not plan.kernel_files:
            pytest.skip("only TensorRT-RTX compiles kernels")

        def bytes_at_the_start(profile):
            with plan.context:
                kernels = Kernels(plan.kernel_files[profile], plan.engine.create_runtime_config())
                return len(bytes(kernels.cache.serialize()))

        empty = bytes_at_the_start(1)
        engine.warm_up([0])
        assert bytes_at_the_start(1) == bytes_at_the_start(0) > empty


def test_the_api_takes_the_tightest_profile_with_its_own_buffers_too():
    cupy = pytest.importorskip("cupy")
    with tanh_engine("2,4,1:8:64") as engine:
        for rows in (4, 2, 9, 4):
            x = normal(rows, 16)
            np.testing.assert_allclose(engine.run({"x": x})["y"], np.tanh(x), atol=1e-5)
            given, y = cupy.asarray(x), cupy.empty(x.shape, "float32")
            with engine.create_execution() as execution:
                assert execution.set_input_shapes({"x": x.shape}) == {"y": x.shape}
                execution.enqueue({"x": given.data.ptr, "y": y.data.ptr}, stream=cupy.cuda.get_current_stream())
                np.testing.assert_allclose(y.get(), np.tanh(x), atol=1e-5)
