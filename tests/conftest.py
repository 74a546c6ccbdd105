import logging
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

from helpers import Result, json_or_none
from helpers.attention_builds import data, source  # noqa: F401 (fixtures)
from helpers.attention_control_flow import case  # noqa: F401 (fixtures)
from helpers.quantized import made  # noqa: F401 (fixtures)
from helpers.remote_cache import machine, store  # noqa: F401 (fixtures)
from tensoracle_cli.cache.remote.connection import READ_ONLY, TIMEOUT, URL
from tensoracle_cli.cli.main import execute
from tensoracle_cli.engine import cuda
from tensoracle_cli.engine.target import Target
from tensoracle_cli.errors import UnsupportedError
from tensoracle_cli.ir.precision import FP32
from tensoracle_cli.workflows.example import example

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell starts a background job with Ctrl-C ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the stress and mutation tests at full length")


@pytest.fixture
def long(request):
    return request.config.getoption("--long")


@pytest.fixture
def only_long(long):
    if not long:
        pytest.skip("it is slow; use --long")


@pytest.fixture(autouse=True)
def workspace(request, tmp_path, monkeypatch):
    """Each test has its own folder and cache. Only the tests marked `gpu` see a GPU."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORACLE_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("NVIDIA_TF32_OVERRIDE", URL, READ_ONLY, TIMEOUT):
        monkeypatch.delenv(name, raising=False)
    if request.node.get_closest_marker("gpu"):
        try:
            target = Target.here()
            target.require_gpu()
            target.require([FP32])
        except UnsupportedError as error:
            pytest.skip(error.message)
    elif cuda.find_gpu():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(cuda, "_why_no_gpu", lambda: "the test hides it")


@pytest.fixture
def cli(capfd):
    """Runs a command in this process. `helpers.spawn` runs one in another."""

    def run(*arguments, code=0):
        capfd.readouterr()
        for handler in logging.getLogger("transformers").handlers:
            if type(handler) is logging.StreamHandler:  # It keeps the stderr of the test that first imported it.
                handler.stream, handler.flush = sys.stderr, sys.stderr.flush
        found = execute(list(map(str, arguments)))
        out, err = capfd.readouterr()
        return Result(found, out, err, json_or_none(arguments, out)).expecting(code)

    return run


@pytest.fixture
def linear(tmp_path):
    """The linear example, in the working folder."""
    example("linear", tmp_path)
    return "recipe.py", "weights.safetensors"
