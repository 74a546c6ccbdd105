"""What holds for any graph at every precision. It is judged on the real network, apart from the passes' own checks."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx_node_cases
import random_graphs
from helpers import relative_l2
from tensoracle_cli.dtypes import short_name
from tensoracle_cli.errors import BuildError, OracleLacksError, PrecisionUnavailableError, TensoracleError
from tensoracle_cli.ir.difference import difference
from tensoracle_cli.ir.operators import CONVERSIONS, PRODUCTS, Op
from tensoracle_cli.ir.precision import FP16
from tensoracle_cli.ir.rewriter import Rewriter
from tensoracle_cli.model.config import BuildConfig
from tensoracle_cli.model.config_file import Setup
from tensoracle_cli.model.model import LoadedModel
from tensoracle_cli.network import writeback
from tensoracle_cli.network.readback import Readback
from tensoracle_cli.oracle.evaluate import Oracle
from tensoracle_cli.process.listener import Listener
from tensoracle_cli.quantization import pipeline, shares
from tensoracle_cli.quantization.formats import PRECISIONS
from tensoracle_cli.quantization.policy import parse_keep
from tensoracle_cli.quantization.scales import Scales
from tensoracle_cli.samples.samples import open_samples
from tensoracle_cli.sources.source import Source
from tensoracle_cli.tensors.weights import Weights
from tensoracle_cli.workflows.inspect import inspect

NARROW = list(PRECISIONS.values())[1:]
# The relative L2 error of one matmul of normal values, from the size of each format's steps.
ONE_LAYER_ERRS = {"fp16": 4e-4, "bf16": 3e-3, "int8": 0.01, "int8row": 0.01, "fp8": 0.035, "fp8row": 0.035}
ONE_LAYER_ERRS |= {"mxfp8": 0.035, "int4": 0.1, "nvfp4": 0.13, "lut4": 0.08, "lut3": 0.17, "lut2": 0.4, "lut1": 0.6}


def multiplications(graph, batch):
    """Of each layer that multiplies by constant weights, from the arrays that it really meets."""
    counts = {}

    class Counting(Oracle):
        def evaluate(self, node, given):
            results = super().evaluate(node, given)
            constants = [value for t, value in zip(node.inputs, given, strict=True) if t in graph.constants]
            if node.op in PRODUCTS and (constants or "kernel" in node.attrs):
                size = node.attrs["kernel"].size if node.op is Op.CONVOLUTION else constants[0].size
                channels = node.attrs.get("num_output_maps", random_graphs.WIDTH)
                counts[node] = counts.get(node, 0) + results[0].size * size // channels
            return results

    Counting(graph).run(batch)
    return counts


def really(graph, name, with_weights):
    """What the layer of this name computes in, by the types around it. None where another has absorbed it."""
    node = next((node for node in graph.nodes if node.name == name), None)
    if node is None:
        return None
    floats = short_name(graph.tensors[node.outputs[0]].dtype)
    while node and node.op not in PRODUCTS and name in with_weights:  # Past the scalings and slices of its result.
        if ":lut" in node.name:
            return "lut"
        node = graph.producer.get(node.reads[0])
    codes = node and node.op in PRODUCTS and len(node.reads) > 1 and graph.codes_behind(node.reads[1])
    return floats if not codes else short_name(codes) + ("" if floats == "fp32" else f"-{floats}")


def hold_the_promises(cli, program, precisions):
    files, data = random_graphs.written(program)
    cli("calibrate", *files, *data, "-p", "int8", "-p", "fp8", "-p", "nvfp4", "-o", "scales.safetensors")
    shapes = {"x": open_samples(data[1:]).span("x", ["x"])}
    source = Source(Path(files[0]), (Path(files[1]),))
    config = BuildConfig(scales=(Path("scales.safetensors"),), shapes=shapes)
    model, batch = LoadedModel(source, source.target(), open_samples(data[1:])), dict(np.load(data[1]))
    plain = model.at(config).graph
    exact, counts = Oracle(plain).run(batch), multiplications(plain, batch)
    weighted = {node.name for node in counts}
    for precision in precisions:
        variant = model.at(config.at(precision))
        real = Readback(variant.definition.network_for(variant.graph).network).graph
        assert difference(variant.graph, real) is None and real.io == plain.io
        meant, found = (Oracle(graph, "strict").run(batch) for graph in (variant.graph, real))
        np.testing.assert_equal(found, meant)
        usual = ONE_LAYER_ERRS[precision.format.name if precision.format else str(precision)]
        assert usual / 8 < relative_l2(found["y"], exact["y"]) < 8 * usual, precision

        view, expected = inspect(Setup(source, config.at(precision)), Listener()), as_seen(str(precision))
        for layer in view.layers:
            assert really(real, layer.name, weighted) in (as_seen(layer.precision), None), (precision, layer)
        covered = [
            n for n in counts if n.op is not Op.CONVOLUTION or not precision.format or precision.format.convolutions
        ]
        taken = sum(counts[node] for node in covered if really(real, node.name, weighted) == expected)
        assert view.shares.narrow == pytest.approx(taken / sum(map(counts.get, covered))), precision

        kept = model.at(config.at(precision).keeping([parse_keep("*")])).graph
        np.testing.assert_equal(Oracle(kept).run(batch), exact)


def as_seen(name):
    """Types show neither the bits of a lookup nor how an activation's scale is found."""
    return "lut" if name.startswith("lut") else name.replace("row", "").removeprefix("nv").removeprefix("mx")


@settings(max_examples=20)
@given(random_graphs.programs, st.permutations(NARROW))
def test_any_graph_is_what_is_reported_at_any_precision(cli, program, precisions):
    hold_the_promises(cli, program, precisions[:12])


def test_a_graph_with_every_step_is_too_at_every_precision(cli):
    hold_the_promises(cli, ([(step, 0, 1) for step in random_graphs.STEPS], {3}), NARROW)


def leaves_a_product_out(monkeypatch):
    def quantize(graph, placement):
        one_less = {node.outputs[0]: FP16 for node in list(placement.scales)[:1]}
        return quantize_all(graph, dataclasses.replace(placement, precisions=placement.precisions | one_less))

    quantize_all = pipeline.lower_products
    monkeypatch.setattr(pipeline, "PASSES", [quantize if each is quantize_all else each for each in pipeline.PASSES])


def leaves_the_floats_wide(monkeypatch):
    monkeypatch.setattr(pipeline, "PASSES", [each for each in pipeline.PASSES if each is not pipeline.narrow_regions])


def forgets_to_rewire(monkeypatch):
    monkeypatch.setattr(writeback, "set_input", lambda *_: None)


def counts_a_body_once(monkeypatch):
    shapes = lambda graph: {number: tensor.shape for number, tensor in graph.tensors.items()}  # noqa: E731
    monkeypatch.setattr(shares, "counted_by_running", lambda g, _: shares.counted_from_shapes(g, shapes(g)))


BROKEN_ON = ([("late(a)", 0, 0), ("looped(a, b, 3)", 0, 1), ("a @ shared", 0, 0)], set())


@pytest.mark.parametrize("fault", [leaves_a_product_out, leaves_the_floats_wide, forgets_to_rewire, counts_a_body_once])
def test_a_broken_pass_fails_the_property_and_its_own_checks(cli, monkeypatch, fault):
    fault(monkeypatch)
    precisions = [FP16, PRECISIONS["int8-fp16"]]
    if fault is not counts_a_body_once:
        with pytest.raises(BuildError, match="fault in tensoracle"):
            hold_the_promises(cli, BROKEN_ON, precisions)
    for module, check in ((pipeline, "require_sound"), (pipeline, "require_as_placed"), (writeback, "difference")):
        monkeypatch.setattr(module, check, lambda *_: None)
    with pytest.raises(AssertionError):
        hold_the_promises(cli, BROKEN_ON, precisions)


def test_a_pass_that_mixes_types_is_stopped(cli, monkeypatch):
    def drop_the_casts(graph, _):
        rewriter = Rewriter(graph)
        for node in graph.nodes:
            casts = {t: graph.producer[t] for t in node.reads if t in graph.producer}
            wide = {t: cast.reads[0] for t, cast in casts.items() if cast.op in CONVERSIONS}
            rewriter.change(node, inputs=tuple(wide.get(tensor, tensor) for tensor in node.inputs))
        return rewriter.finish()

    monkeypatch.setattr(pipeline, "PASSES", [pipeline.narrow_regions, drop_the_casts])
    with pytest.raises(BuildError, match=r"after drop_the_casts, layer 'fc' mixes the types"):
        hold_the_promises(cli, BROKEN_ON, [FP16])


def test_every_layer_of_the_onnx_node_tests_is_written_back_as_it_was_meant():
    written = set()
    for case in onnx_node_cases.all_cases().values():
        network = onnx_node_cases.parsed(case.model)
        try:
            readback = network and Readback(network)
        except TensoracleError:
            continue
        if not readback or readback.graph.has_narrow_layers:
            continue
        try:
            meant = pipeline.lower(pipeline.decide(readback.graph, FP16, (), Scales(Weights([]), dict)))
        except (PrecisionUnavailableError, OracleLacksError):
            continue
        found = writeback.write_back(readback, readback.graph, meant).graph
        written |= {
            node.op for node in found.nodes if node.outputs and found.tensors[node.outputs[0]].dtype == "float16"
        }
    assert len(written) >= 20
