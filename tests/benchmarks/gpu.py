"""Benchmarks that need a GPU."""

from pathlib import Path

import numpy as np

from tensoracle_cli.engine import cuda
from tensoracle_cli.events import Listener
from tensoracle_cli.ir.precision import FP16
from tensoracle_cli.model.cached_plans import obtain, request_for
from tensoracle_cli.model.engines import Engine
from tensoracle_cli.model.source import Source
from timing import OURS, POLYGRAPHY, medians, process, report, resident_mib

ENCODER = Source(Path(__file__).with_name("encoder.py"))
BATCH = {"x": np.random.default_rng(0).standard_normal((8, 128, 384), np.float32)}


def _encoder():
    target = ENCODER.target()
    return Engine(obtain(request_for(ENCODER, target, FP16), Listener(), load=True), target)


def inference():
    with _encoder() as engine:
        ours = engine.run(BATCH)["y"]
        from polygraphy.backend.trt import TrtRunner, engine_from_bytes

        with TrtRunner(engine_from_bytes(engine.plan.read_bytes())) as runner:
            np.testing.assert_allclose(runner.infer(BATCH)["y"], ours, atol=0.05)
            times = medians(lambda: engine.run(BATCH), lambda: runner.infer(BATCH), rounds=5, calls=200)
    report("inference, host to host", times[0], "TrtRunner.infer", times[1])


def warm_run():
    np.savez("batch.npz", **BATCH)
    process(*OURS, "build", ENCODER.recipe, "--precision", "fp16", "-o", "encoder.plan")()
    run = (*OURS, "run", "--input", "batch.npz", "-o", "y.npy", "--device", "gpu")
    by_recipe, by_plan, peer = medians(
        process(*run, ENCODER.recipe, "--precision", "fp16"),
        process(*run, "encoder.plan"),
        process(*POLYGRAPHY, "run", "encoder.plan", "--trt", "--model-type", "engine"),
        rounds=3,
    )
    report("a warm run of the recipe, whole process", by_recipe, "polygraphy run", peer)
    report("a warm run of the plan, whole process", by_plan, "polygraphy run", peer)


def memory():
    def used():
        with cuda.Context(cuda.find_gpu()):
            free, total = cuda.check(cuda.driver().cuMemGetInfo())
        return np.array([(total - free) / 2**20, resident_mib()])

    def cycle(engines, inferences):
        for _ in range(engines):
            with _encoder() as engine:
                for _ in range(inferences):
                    engine.run(BATCH)

    cycle(20, 100)
    before = used()
    cycle(1, 10_000)
    print("10,000 inferences: the GPU grew by {:.1f} MiB and the host by {:.1f} MiB".format(*(used() - before)))
    cycle(200, 2)
    print("and after 200 engines: the GPU by {:.1f} MiB and the host by {:.1f} MiB".format(*(used() - before)))


BENCHMARKS = (inference, warm_run, memory)
