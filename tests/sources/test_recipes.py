"""Loading recipes, and what their mistakes look like."""

from pathlib import Path

import numpy as np
import pytest

from helpers import inputs, line_of, normal, outputs, recipe, save_weights, spawn

X = 'x = model.input("x", "float32", (2,))\n'
ONES = {"x": np.ones(2, np.float32)}


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        ("y = = 1", "syntax error"),
        ("y = 1 / 0", "ZeroDivisionError"),
        ('y = weights["dense.wieght"]', "dense.weight"),
        ('y = __import__("safetensors.numpy").numpy.load_file(path)["dense.wieght"]', "dense.weight"),
        ('y = layers.linear(x, "dens")', "dense.weight"),
        ("y = x + np.ones(3)", "broadcast"),
        ('y = x + model.input("i", "int32", (2,))', "type"),
        ('y = x + network.add_input("x", trt.float32, (2,))', "one name"),
        ("y = x; network.add_softmax(x.raw).axes = 3", "TensorRT refused"),
        ('y = __import__("sys").exit(0)', "sys.exit(0)"),
        ('y = x.astype("float16")', "float32"),
        ("y = x if x > 0 else x", "layers.where"),
    ],
)
def test_a_mistake_shows_the_recipes_own_line(cli, mistake, said):
    source = recipe(f'{X}{mistake}\nmodel.output("y", y)', dense__weight=[1])
    result = cli("build", *source, "--json", code=2)
    assert said in result.err and f"recipe.py:{line_of(mistake)}" in result.err and mistake in result.err
    assert result.json["error"]["line"] == line_of(mistake) and "cudaError" not in result.err


def test_debug_gives_the_traceback(capfd):
    from tensoracle_cli.cli.main import execute

    assert execute(["build", *recipe("1 / 0"), "--debug"]) == 2
    assert "Traceback" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("x = 1", "no function graph"),
        ("def graph(path): pass", "must return a function"),
        ("def graph(path): return lambda network: None", "no output"),
        ("declaration = {}\ndef graph(path): return lambda network: None", "must be an EngineBuild"),
        ("def graph(path): path.parent", "No WEIGHTS"),
        ("", "is empty"),
        ("\0\1\2", "not a recipe"),
    ],
)
def test_a_file_that_is_no_recipe_is_refused(cli, text, said):
    Path("recipe.py").write_text(text)
    assert said in cli("build", "recipe.py", code=2).err


def test_whatever_a_recipe_prints_stdout_stays_json():
    body = f'{X}print("one"); os.write(1, b"two"); os.system("echo three"); model.output("y", x * 2)'
    result = spawn("build", *recipe(body, head="import os"), "--json")
    assert result.json["cache"] == "miss" and all(word in result.err for word in ("one", "two", "three"))


@pytest.mark.parametrize("name", ["numpy.py", "tensorrt.py", "my récipe.py"])
def test_a_recipe_may_have_any_name_and_any_neighbours(name):
    for neighbour in ("ml_dtypes", "fractions"):
        Path(f"{neighbour}.py").write_text("raise SystemExit('shadowed')")
    source = recipe(f'{X}model.output("y", x * 2)', name=name, head="import fractions, ml_dtypes")
    assert outputs(spawn, *source, *inputs(**ONES))["y"].tolist() == [2, 2]


def test_a_recipe_with_a_bom_and_crlf_loads(cli, linear):
    Path("recipe.py").write_text(Path("recipe.py").read_text(), "utf-8-sig", newline="\r\n")
    assert cli("build", *linear, "--json").json["cache"] == "miss"


def test_settings_take_the_type_of_their_parameter(cli):
    body = f'{X}print(repr((a, b, c, d, e))); model.output("y", x * 2)'
    source = recipe(body, parameters='path, a: int, b=0.5, c=False, d="", e=None')
    settings = [part for text in ("a=3", "b=2", "c=true", "d=007", "e=1.5") for part in ("--set", text)]
    assert "(3, 2.0, True, '007', 1.5)" in cli("build", *source, *settings).err
    for given, said in (
        ((), "--set a="),
        (("--set", "a=x"), "type int"),
        (("--set", "z=1"), "a, b, c, d, e"),
        (("--set", "a"), "NAME=VALUE"),
    ):
        assert said in cli("build", *source, *given, code=2).err


def test_the_flag_comes_before_the_declaration_and_that_before_the_data(cli):
    body, run = 'model.output("y", model.input("x", "float32", (-1,)) * 2)', (*inputs(x=np.ones(9)), "-o", "y.npy")
    assert "--shape x=1" in cli("build", *recipe(body), code=2).err
    cli("run", "recipe.py", *run)
    recipe(body, head='declaration = EngineBuild({"x": InputShape.ranged([1], [2], [4])})')
    assert "1..4" in cli("run", "recipe.py", *run, code=2).err
    cli("run", "recipe.py", *run, "--shape", "x=9")
    for shape in ("y=9", "x=9x9", "x=4:2:1", "x=1:2", "x=-1", "x=99999999999"):
        cli("build", "recipe.py", "--shape", shape, code=2)


@pytest.mark.parametrize(
    ("declared", "said"),
    [
        ('"y": TensorSpec(np.float32, (2,))', None),
        ('"y": TensorSpec("int32", (2,))', "'y' has dtype"),
        ('"y": TensorSpec(trt.float32, (3,))', "'y' has shape"),
        ("", "output 'y'"),
    ],
)
def test_a_mismatch_with_io_names_the_tensor_and_the_field(cli, declared, said):
    head = "from tensoracle_cli import EngineIO, TensorSpec\n"
    head += f'io = EngineIO({{"x": TensorSpec("float32", (2,))}}, {{{declared}}})'
    assert (said or "") in cli("build", *recipe(f'{X}model.output("y", x * 2)', head=head), code=2 if said else 0).err


def test_further_weights_reach_load_weights(cli):
    source = recipe(f'{X}model.output("y", x * weights["w"] * weights["s"])', w=[2], s=[1])
    save_weights("scales.safetensors", {"s": [5]})
    assert outputs(cli, *source, "scales.safetensors", *inputs(**ONES))["y"].tolist() == [10, 10]


@pytest.mark.parametrize("form", ["w.T", "w.T.astype('>f4')", "w.T.astype(np.float64)", "trt.Weights(w.T)"])
def test_a_weight_in_any_layout_gives_the_clean_result(cli, form):
    body = f"""
        w = weights["w"]
        c = layers.Tensor(model, network.add_constant((3, 2), {form}).get_output(0))
        w[:] = 0
        model.output("y", model.input("x", "float32", (3, 2)) + c)
    """
    found = outputs(cli, *recipe(body, w=normal(2, 3)), *inputs(x=np.zeros((3, 2))))["y"]
    np.testing.assert_array_equal(found, normal(2, 3).T)


POINTERS = """
import ml_dtypes
def from_a_local(values):
    narrow = values.astype(ml_dtypes.bfloat16)
    return trt.Weights(trt.bfloat16, narrow.ctypes.data, narrow.size)
def from_a_temporary(values):
    return trt.Weights(trt.bfloat16, values.astype(ml_dtypes.bfloat16).ctypes.data, values.size)
def from_an_array(values):
    return values.astype(ml_dtypes.bfloat16)
"""


@pytest.mark.parametrize("size", [4, 1 << 20])
@pytest.mark.parametrize("maker", ["from_a_local", "from_a_temporary", "from_an_array"])
def test_a_constant_made_by_pointer_is_right_or_refused(cli, maker, size):
    body = f"""
        c = network.add_constant(({size},), {maker}(np.full({size}, 1.5))).get_output(0)
        litter = [np.full({size}, 7, np.uint16) for _ in range(20)]
        model.output("y", model.input("x", "float32", (1,)) * layers.Tensor(model, c).astype("float32"))
    """
    result = cli("run", *recipe(body, head=POINTERS), *inputs(x=[2.0]), "-o", "y.npy", code=None)
    if maker == "from_a_temporary":
        assert result.code == 2 and "temporary" in result.err
    else:
        assert (np.load("y.npy") == 3).all()


@pytest.mark.parametrize("layer", ["conv", "network.get_layer(0)"])
def test_a_bias_set_from_a_temporary_is_kept(cli, layer):
    body = f"""
        conv = network.add_convolution_nd(network.add_input("x", trt.float32, (1, 1, 1, 1)), 2, (1, 1), np.ones(2, "f"))
        assert isinstance(conv, trt.IConvolutionLayer) and isinstance(network, trt.INetworkDefinition)
        {layer}.bias = np.float32([10, 20])
        litter = [np.float32([7, 7]) for _ in range(20)]
        model.output("y", layers.Tensor(model, conv.get_output(0)))
    """
    assert outputs(cli, *recipe(body), *inputs(x=np.ones((1, 1, 1, 1))))["y"].ravel().tolist() == [11, 21]


def test_the_helpers_follow_numpy(cli):
    body = """
        x = model.input("x", "float32", (-1, 3))
        row = x.mean(0)
        model.output("arithmetic", (1 - x) / (2 + -row) + 3 / layers.maximum(x, 0.5) + np.float32([1, 2, 3]) * x)
        model.output("choice", layers.concat([layers.where(x < 0, 1, 2), layers.tanh(x)], -1).max(1))
        model.output("picked", layers.take(x, layers.positions(x, 0), 0).transpose(1, 0).reshape(-1))
    """
    x = normal(4, 3)
    found = outputs(cli, *recipe(body), *inputs(x=x))
    np.testing.assert_allclose(
        found["arithmetic"], (1 - x) / (2 - x.mean(0)) + 3 / np.maximum(x, 0.5) + [1, 2, 3] * x, atol=1e-5
    )
    np.testing.assert_array_equal(found["choice"], np.where(x < 0, 1, 2).max(1))
    np.testing.assert_array_equal(found["picked"], x.T.ravel())
