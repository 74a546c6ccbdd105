"""Benchmarks that need a GPU."""

import json
import statistics
import subprocess
from pathlib import Path

import numpy as np

from tensoracle_cli.engine import cuda
from tensoracle_cli.events import Listener
from tensoracle_cli.ir.precision import FP16
from tensoracle_cli.model.cached_plans import obtain, request_for
from tensoracle_cli.model.engines import Engine
from tensoracle_cli.model.source import Source
from timing import OURS, POLYGRAPHY, ROOT, medians, process, report, resident_mib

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


def resnet():
    import timm
    import torch
    from safetensors.torch import save_file

    model = timm.create_model("resnet18").eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.05)  # timm starts some at zero, which a compiler could fold away.
    save_file(model.state_dict(), "resnet.safetensors")
    command = [*OURS, "bench", ROOT / "recipes" / "resnet.py", "resnet.safetensors", "--precision", "fp16", "--json"]
    row = json.loads(subprocess.check_output(command))["precisions"]["fp16"]
    assert row["relative_l2_error"] < 0.01, "a wrong engine's speed is worth nothing"
    ours = row["gpu"]["median_ms"]
    torch.backends.cudnn.benchmark = True
    for name, layout in (("", torch.contiguous_format), (", channels last", torch.channels_last)):
        model = model.to("cuda", torch.float16, memory_format=layout)
        pixels = torch.randn(32, 3, 224, 224).to("cuda", torch.float16, memory_format=layout)
        times, (start, end) = [], (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.inference_mode():
            for _ in range(350):
                start.record()
                model(pixels)
                end.record()
                end.synchronize()
                times.append(start.elapsed_time(end))
        report(
            "ResNet-18, batch 32, fp16, GPU time",
            ours / 1e3,
            f"PyTorch eager{name}",
            statistics.median(times[50:]) / 1e3,
        )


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


BENCHMARKS = (inference, warm_run, resnet, memory)
