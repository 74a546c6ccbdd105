"""The names that we use, against TensorRT 11's real bindings. That shows names and signatures, and no behaviour."""

import ast
import importlib.util
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from helpers import ROOT, python

# Reached only under TensorRT-RTX.
RTX_ONLY = {
    *("ComputeCapability", "num_compute_capabilities", "set_compute_capability"),
    *("CudaGraphStrategy", "cuda_graph_strategy", "create_runtime_cache", "set_runtime_cache"),
    *("DynamicShapesKernelSpecializationStrategy", "dynamic_shapes_kernel_specialization_strategy"),
}
# Reached only under TensorRT 11, on objects whose class the source does not show.
ONLY_11 = {
    "IPluginRegistry": ["load_library"],
    "IBuilderConfig": ["create_timing_cache", "set_timing_cache"],
    "ITimingCache": ["serialize"],
}
LISTING = """
import json, re, {module} as trt
def signatures(value):
    lines = re.findall(r"(?m)^(?:\\d+\\. )?\\w+(\\(.*\\)) ->", getattr(value, "__doc__", None) or "")
    return [re.findall(r"[(,] ?(\\w+): ", line) for line in lines] if callable(value) else []
def members(owner):
    names = dir(owner) if isinstance(owner, type) else []
    return {{name: signatures(getattr(owner, name, None)) for name in names if name[0] != "_"}}
print(json.dumps({{name: members(value) for name, value in vars(trt).items() if name[0] != "_"}}))
"""


@pytest.fixture
def eleven():
    """Empty functions stand in for TensorRT's libraries, so that the bindings import. None is called."""
    if not ((spec := importlib.util.find_spec("tensorrt_bindings")) and shutil.which("cc")):
        pytest.skip("it needs tensorrt-cu13-bindings and a C compiler")
    needed = subprocess.check_output(["nm", "-D", "-u", Path(spec.origin).with_name("tensorrt.so")], text=True)
    names = re.findall(r"(?m) U ((?:create|get|init)[A-Z]\w+)$", needed)
    Path("empty.c").write_text("".join(f"void {name}(void) {{}}" for name in names))
    subprocess.run(["cc", "-shared", "-fPIC", "empty.c", "-o", "empty.so"], check=True)
    for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        Path(f"lib{name}.so.11").symlink_to("empty.so")
    return json.loads(python(LISTING.format(module="tensorrt_bindings"), {"LD_LIBRARY_PATH": os.getcwd()}))


def used():
    """Every attribute and every word of a string in the source; and each `trt.A` or `trt.A.B`."""
    words, chains = set(), set()
    for file in (*(ROOT / "tensoracle_cli").rglob("*.py"), *(ROOT / "recipes").glob("*.py")):
        tree = ast.parse(text := file.read_text())
        docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute):
                words.add(node.attr)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                words.update(re.findall(r"\w+", node.value) if re.fullmatch(r"[\w@ ]+", node.value) else ())
        chains.update(re.findall(r"(?<![\"\w])trt\.([A-Za-z]\w*)(?:\.([A-Za-z]\w*))?", text))
    return words - {"load_weights", "tensorrt_rtx"}, chains  # These two are our own.


def test_tensorrt_11_has_every_name_that_we_use_with_the_same_parameters(eleven):
    rtx, (words, chains) = json.loads(python(LISTING.format(module="tensorrt_rtx"))), used()
    chains |= {(owner, name) for owner, names in ONLY_11.items() for name in names}
    shared = {(owner, name) for owner in rtx.keys() & eleven.keys() for name in rtx[owner].keys() & words}
    wanted = {pair for pair in chains | shared | {(name, "") for name in rtx.keys() & words} if not RTX_ONLY & {*pair}}
    assert len(wanted) > 500
    assert [pair for pair in sorted(wanted) if pair[0] not in eleven or pair[1] not in ("", *eleven[pair[0]])] == []
    differing = [
        (owner, name, parameters)
        for owner, name in sorted(wanted & shared)
        for parameters in rtx[owner][name]
        if all(other[: len(parameters)] != parameters for other in eleven[owner][name])
    ]
    assert differing == []
    assert words >= RTX_ONLY and not RTX_ONLY & {name for owner in eleven for name in (owner, *eleven[owner])}
