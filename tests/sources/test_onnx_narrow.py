"""Files that are already in fp16, bf16 or Q/DQ form can be taken to another precision."""

import ml_dtypes
import numpy as np
import pytest

from helpers import inputs, normal, onnx_model, outputs, relative_l2

X, UP, DOWN, BIAS = normal(16, 256), normal(256, 256) / 16, normal(256, 32) / 16, normal(256)
MLP = """g (float[16,256] x) => (float[16,32] y) {
    [up] a = Gemm(x, w1, b)  [relu] h = Relu(a)  [down] y = MatMul(h, w2)
}"""
EXACT = np.maximum(X @ UP + BIAS, 0) @ DOWN


def error(cli, *arguments):
    return relative_l2(outputs(cli, *arguments, *inputs(x=X))["y"], EXACT)


@pytest.mark.parametrize(
    ("name", "dtype", "own"), [("float16", np.float16, "fp16"), ("bfloat16", ml_dtypes.bfloat16, "bf16")]
)
def test_a_narrow_file_is_widened_calibrated_and_tuned(cli, name, dtype, own):
    weights = {"w1": UP.astype(dtype), "w2": DOWN.astype(dtype), "b": BIAS.astype(dtype)}
    model, data = onnx_model(MLP.replace("float", name), **weights), inputs(x=X)
    assert [cli("build", model, *p, "--json").json["precision"] for p in ((), ("-p", "fp32"), ())] == [own, "fp32", own]
    assert error(cli, model, "-p", "fp32") < error(cli, model) == error(cli, model, "-p", own)
    cli("calibrate", model, *data, "--method", "fit", "-p", "int8", "-o", "scales.safetensors")
    narrow = (model, "scales.safetensors", "-p", "int8-fp16")
    row = cli("check", *narrow, *data, "--json").json["precisions"]["int8-fp16"]
    assert row["quantized_share"] == 1 and 3e-3 < (found := row["predicted"]["y"]["relative_l2_error"]) < 0.03
    assert cli("build", *narrow, "--json").json["precision"] == "int8-fp16"
    assert cli("explain", *narrow, *data, "--json").json["layers"][0]["name"] in ("up", "down")
    assert (
        len(cli("tune", *narrow, *data, "--max-rel-l2", 0.9 * found, "-o", "policy.toml", "--json").json["kept"]) == 1
    )
    cli("export", *narrow, "--policy", "policy.toml", "-o", "tuned.onnx")
    assert list(cli("check", model, "scales.safetensors", *data, "--json").json["precisions"]) == [own]


def quantized_by_onnxruntime(**options):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"x": X}])

        def get_next(self):
            return next(self.batches, None)

    quantization.quantize_static(onnx_model(MLP, opset=18, w1=UP, w2=DOWN, b=BIAS), "qdq.onnx", Reader(), **options)
    return "qdq.onnx"


@pytest.mark.parametrize("per_channel", [False, True])
def test_onnxruntimes_symmetric_file_loads_with_its_int32_biases(cli, per_channel):
    model = quantized_by_onnxruntime(per_channel=per_channel, extra_options={"ActivationSymmetric": True})
    assert cli("build", model, "--json").json["precision"] == "int8"
    assert error(cli, model, "-p", "fp32") < error(cli, model) < 0.05
    cli("check", model, *inputs(x=X), "--reference", "onnxruntime", "--max-rel-l2", 0.01)


def test_its_default_file_is_refused_with_the_way_out_and_that_way_works(cli):
    model = quantized_by_onnxruntime()
    said = cli("build", model, code=3).err
    assert "zero point" in said and "-p fp16" in said and "CUDA" not in said and len(said) < 400
    assert error(cli, model, "-p", "fp16") < 0.03  # Its Relu is only in the range of its codes.
    cli("calibrate", model, *inputs(x=X), "-o", "scales.safetensors")
    assert error(cli, model, "scales.safetensors", "-p", "int8-fp16") < 0.05
    cli("build", model, "scales.safetensors", "-p", "int8-fp16")
