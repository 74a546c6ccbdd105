import os
import pty
import re
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt

from helpers import COMMAND, inputs, outputs, python, recipe, spawn
from tensoracle_cli.cli.reports import plots
from tensoracle_cli.cli.reports.document import Plot

NAMES = ["[/bold]", "../x", "a=b", "<script>alert(1)</script>", "a|b `c` *d* [e](f) &amp;", "größe 速度", ":smile:"]
REPORTS = ("--junit", "r.xml", "--markdown", "r.md", "--html", "r.html")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


def cases():
    reader = pytest.importorskip("junitparser")
    return {
        (case.classname, case.name): [type(result).__name__ for result in case.result]
        for suite in reader.JUnitXml.fromfile("r.xml")
        for case in suite
    }


def test_junit_has_a_case_for_each_precision_and_output(cli):
    cli("example", "bert", ".")
    cli("check", "recipe.py", "weights.safetensors", "--input", "inputs.npz", "--max-rel-l2", 0.05, *REPORTS, code=1)
    results = {
        "fp32": ["Skipped"],
        "fp16": [],
        "bf16": [],
        "int8": ["Skipped"],
        "fp8": ["Skipped"],
        "int4": ["Failure"],
    }
    assert cases() == {
        (precision, name): result
        for precision, result in results.items()
        for name in ("last_hidden_state", "embedding")
    }
    assert Path("r.html").read_text().count("<svg") == 7  # six histograms and the overview


def test_names_stay_text_in_every_report(cli):
    np.savez("a é.npz", **dict.fromkeys([*NAMES, "bell\a\x1b[31m"], np.ones(2)))
    np.savez("b.npz", **dict.fromkeys([*NAMES, "bell\a\x1b[31m"], np.arange(2.0)))
    out = cli("compare", "a é.npz", "b.npz", "--atol", 0, *REPORTS, code=1).out
    assert all(name in out for name in NAMES) and "\x1b" not in out
    assert {name for _, name in cases()} >= set(NAMES)
    markdown = MarkdownIt("commonmark").enable("table").render(Path("r.md").read_text("utf-8"))
    for page in (Page(Path("r.html").read_text("utf-8")), Page(markdown)):
        assert set(NAMES) <= set(page.texts)
        assert not page.tags & {"script", "a", "code", "em", "link", "img"} and not page.attributes & {"src", "href"}


@pytest.mark.parametrize("name", NAMES)
def test_any_name_can_be_an_input_and_an_output(cli, name):
    source = recipe(f'model.output({name + "!"!r}, model.input({name!r}, "float32", (-1,)) * 2)', name="my récipe.py")
    np.save("x é.npy", [1.0])
    assert outputs(cli, *source, "--input", f"{name}=x é.npy", "--shape", f"{name}=1") == {f"{name}!": 2}
    assert name in cli("inspect", cli("build", *source, "--shape", f"{name}=1", "--json").json["key"]).out
    assert not Path("../x!.npy").exists()


def test_explain_plots_the_error_by_layer(cli, linear):
    cli("explain", *linear, "-p", "int8", *REPORTS[2:])
    assert "Error by layer" in Page(Path("r.html").read_text()).texts and "| product |" in Path("r.md").read_text()


def test_a_report_that_cannot_be_written_is_refused_before_the_work(cli, linear):
    cli("check", *linear, "--html", "missing/r.html", code=2)
    cli("check", *linear, "--html", "recipe.py", code=2)
    assert "graph" in Path("recipe.py").read_text()


def on_terminal(*arguments):
    ours, theirs = pty.openpty()
    environment = os.environ | {"COLUMNS": "80", "TERM": "xterm"}
    process = subprocess.Popen([*COMMAND, *arguments], stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)
    shown = b""
    try:
        while chunk := os.read(ours, 4096):
            shown += chunk
    except OSError:  # The other side has closed.
        pass
    os.close(ours)
    assert process.wait() == 0
    return shown.decode()


def test_a_terminal_gets_a_progress_bar_and_colour_and_a_pipe_gets_neither(linear):
    assert "━" in on_terminal("build", *linear)
    check = ("check", *linear, "--input", "inputs.npz", "--limits", "limits.toml")
    assert re.search(r"\x1b\[32mpassed", on_terminal(*check))
    result = spawn(*check, env={"FORCE_COLOR": "1"})
    assert "\x1b" not in result.out + result.err
    assert "0.00357" in spawn(*check, env={"PYTHONIOENCODING": "ascii"}).out


def test_a_closed_pipe_does_not_change_the_exit_code():
    inputs(x=[1.0])
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [*COMMAND, "compare", "inputs.npz", "inputs.npz", "--atol", "0"], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], {"numpy", "rich"}),
        (["cache", "ls", "--json"], {"numpy", "rich"}),
        (["build", "recipe.py", "weights.safetensors"], {"numpy", "rich"}),
        (["build", "dense.py", "-p", "int8row-fp16"], {"numpy", "rich"}),
        (["compare", "inputs.npz", "inputs.npz"], set()),
    ],
)
def test_quick_commands_import_only_what_they_need(cli, linear, arguments, unwanted):
    cli("build", *linear)
    body = 'model.output("y", model.input("x", "float32", (2, 16)) @ np.eye(16))'
    cli("build", *recipe(body, name="dense.py"), "-p", "int8row-fp16")
    script = (
        f"import sys; from tensoracle_cli.cli.main import execute; assert not execute({arguments}); print(*sys.modules)"
    )
    loaded = set(python(script).splitlines()[-1].split())
    assert not loaded & {"tensorrt_rtx", "tensorrt", "onnx", "ml_dtypes", "filelock", "safetensors", *unwanted}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ca", ["calibrate", "cache"]),
        ("cache pr", ["prune"]),
        ("build --prec", ["--precision"]),
        ("build r.py -p int4", ["int4", "int4-fp16", "int4-bf16"]),
    ],
)
def test_the_shell_completes_commands_options_and_precisions(line, expected):
    environment = {
        "_TENSORACLE_COMPLETE": "complete_bash",
        "COMP_WORDS": f"tensoracle {line}",
        "COMP_CWORD": str(len(line.split())),
    }
    assert spawn(env=environment).out.split() == expected


@pytest.mark.parametrize(
    "arguments",
    [
        ("frobnicate",),
        ("build",),
        ("run", "recipe.py"),
        ("build", "recipe.py", "--nope"),
        ("check", "r.py", "--device", "tpu"),
    ],
)
def test_bad_usage_is_exit_2_and_still_json(cli, arguments):
    assert cli(*arguments, "--json", code=2).json["error"]["message"]


def test_the_labels_of_points_that_lie_together_do_not_cover_one_another():
    points = [(f"int{bits}row-fp16", 0.7 + bits / 1000, 0.1) for bits in range(8)] + [("fp32", 3.0, 0.0)]
    labels = plots.draw(Plot("scatter", "", points)).labels[-len(points) :]
    assert [label.text for label in labels] == [name for name, _, _ in points[:-1]] + ["fp32 (no error)"]
    for anchor in ("start", "end"):
        assert (np.diff(sorted(label.y for label in labels[:-1] if label.anchor == anchor)) >= 12).all()
