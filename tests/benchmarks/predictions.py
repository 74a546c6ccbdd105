"""The oracle's predicted error beside an engine's:  python tests/benchmarks/predictions.py minilm|resnet18 CHECKPOINT

Each precision has a `check --device gpu` of its own, on the inputs in tests/data.
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from timing import OURS, ROOT, process

DATA = ROOT / "tests" / "data"
# The recipe, its output, and the data to calibrate on.
MODELS = {
    "minilm": ("bert.py", "embedding", "minilm-calibration.npz"),
    "resnet18": ("resnet.py", "logits", "resnet18-inputs.npz"),
}
PLAIN = ("fp32", "fp16", "fp16 --accumulate fp16", "bf16", "int8row-fp16", "fp8row-fp16", "int4-fp16")
SCALED = ("int8", "int8-fp16", "fp8", "fp8-fp16")
FITTED = ("int8row", "int8", "fp8")


def main(model, checkpoint):
    recipe, output, calibration = MODELS[model]
    source = [ROOT / "recipes" / recipe, checkpoint]

    def line(flags, scales=None):
        arguments = ["check", *source, *[f"{scales}.safetensors"] * bool(scales), "-p", *flags.split()]
        arguments += ["--input", DATA / f"{model}-inputs.npz", "--device", "gpu", "--json"]
        result = json.loads(subprocess.run([*OURS, *map(str, arguments)], capture_output=True).stdout)
        row = result.get("precisions", {}).get(flags.split()[0], {})
        errors = (
            f"{row[side][output]['relative_l2_error']:.3g}" for side in ("predicted", "measured") if row.get(side)
        )
        fault = result.get("error") or (row["reason"] if row["status"] != "reported" else "")
        return f"{model}, {flags}{', fitted' * (scales == 'fit')}: {' -> '.join(errors)} {fault}"

    calibrate = (*OURS, "calibrate", *source, "--input", DATA / calibration)
    with ThreadPoolExecutor(6) as pool:
        jobs = [pool.submit(line, each) for each in PLAIN]
        process(*calibrate, "-o", "plain.safetensors")()
        jobs += [pool.submit(line, each, "plain") for each in SCALED]
        if model == "minilm":
            process(*calibrate, "--method", "fit", *(f"-p{each}" for each in FITTED), "-o", "fit.safetensors")()
            jobs += [pool.submit(line, f"{each}-fp16", "fit") for each in FITTED]
        for job in jobs:
            print(job.result(), flush=True)


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ |= {"TENSORACLE_CACHE_DIR": os.path.join(scratch, "cache"), "OPENBLAS_NUM_THREADS": "2"}
        main(name, folder)
