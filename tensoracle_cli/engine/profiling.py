"""The time that each of a plan's kernels takes, and the layers that it came from."""

import json
import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from tensoracle_cli.arrays import Array
from tensoracle_cli.engine.loading import LoadedPlan
from tensoracle_cli.engine.stepping import runner_for
from tensoracle_cli.network.readback import ONNX_NODE

_SEPARATORS = str.maketrans("\x1e", "\x1f")


@dataclass(frozen=True)
class Kernel:
    name: str
    median_ms: float
    layers: list[str]  # As far as the library tells.


def profile(plan: LoadedPlan, inputs: Mapping[str, Array], count: int) -> list[Kernel]:
    """Slowest first. They are timed one by one and outside a CUDA graph, so they add up to more than an inference."""
    times: dict[str, list[float]] = defaultdict(list)

    class Profiler(plan.trt.IProfiler):  # type: ignore[name-defined, misc]
        def report_layer_time(self, name: str, milliseconds: float) -> None:
            times[name].append(milliseconds)

    with runner_for(plan, capture_graphs=False) as runner:
        runner.stage(inputs)
        runner.gpu_milliseconds(1)
        runner.report_kernels_to(profiler := Profiler())
        runner.gpu_milliseconds(count)
        layers = _layers(runner.describe_kernels())
    del profiler  # It had to outlive the context.
    kernels = [Kernel(name, statistics.median(found), layers.get(name, [])) for name, found in times.items()]
    return sorted((kernel for kernel in kernels if kernel.median_ms > 0), key=lambda kernel: -kernel.median_ms)


def _layers(description: str) -> dict[str, list[str]]:
    try:
        kernels = [kernel for kernel in json.loads(description, strict=False)["Layers"] if isinstance(kernel, dict)]
    except (ValueError, KeyError):
        return {}
    found = {}
    for kernel in kernels:
        labels = filter(None, kernel.get("Metadata", "").translate(_SEPARATORS).split("\x1f"))
        found[kernel["Name"]] = [node[1] if (node := ONNX_NODE.match(label)) else label for label in labels]
    return found
