"""Noticing TF32 in a process where someone else may have started TensorRT-RTX before we could turn it off."""

from functools import cache

import numpy as np

from tensoracle_cli.declaration import BuilderSettings
from tensoracle_cli.engine.loading import LoadedPlan
from tensoracle_cli.engine.runner import Runner
from tensoracle_cli.engine.target import Target
from tensoracle_cli.errors import UnsupportedError
from tensoracle_cli.network import library

_PROBE = 1 + 2.0**-12  # fp32 holds it; TF32, with ten bits of mantissa, rounds it to 1.


def require_true_fp32(target: Target) -> None:
    if not library.load(target.library).tf32_is_known_off and _uses_tf32(target):
        raise UnsupportedError(
            "this process made a TensorRT Builder before tensoracle could turn TF32 off, so fp32 would not be fp32",
            hint=f"Put `from tensoracle_cli import trt` first, or set {library.TF32_VARIABLE}=1 to accept TF32.",
        )


@cache
def _uses_tf32(target: Target) -> bool:
    from tensoracle_cli.engine.building import BuilderOptions, build_plan
    from tensoracle_cli.network.definition import Network

    loaded = library.current()
    gpu = target.require_gpu()
    network = Network(loaded)
    plain = loaded.trt.MatrixOperation.NONE
    a, b = (network.raw.add_input(name, loaded.trt.float32, (64, 64)) for name in "ab")
    network.raw.mark_output(network.raw.add_matrix_multiply(a, plain, b, plain).get_output(0))
    plan = LoadedPlan(
        build_plan(network, BuilderOptions({}, {}, BuilderSettings().optimization_level), target, [gpu.sm]),
        loaded,
        gpu,
        None,
    )
    plan.kernel_files = []  # Kernels that another process stored would answer for that process.
    with Runner(plan) as runner:
        (product,) = runner.run(
            {"a": np.full((64, 64), _PROBE, np.float32), "b": np.eye(64, dtype=np.float32)}
        ).values()
    return bool(product[0, 0] != _PROBE)
