"""From texts to vectors: the README's folder beside sentence-transformers in fp16. It needs a GPU.

python tests/benchmarks/whole_job.py [--release FOLDER]     FOLDER has a checkout of an earlier release, to compare with
"""

import argparse
import inspect
import json
import os
import pydoc_data.topics
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
COUNT = 16_384
CACHES = ("TENSORACLE_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")  # No side may find what another has compiled.
FIRST_VECTOR = "import tensoracle_cli; model = tensoracle_cli.load('best'); model.run(model.prepare(['A first text.']))"


def paragraphs():
    """Distinct paragraphs of prose, from the documentation of Python and of installed packages."""
    texts = list(pydoc_data.topics.topics.values())
    for package in ("numpy", "torch", "transformers"):
        for file in sorted(Path(inspect.getfile(__import__(package))).parent.rglob("*.py")):
            texts += file.read_text("utf-8", "replace").split('"""')[1::2]
    found = {" ".join(part.split()) for text in texts for part in text.split("\n\n")}
    prose = sorted(it for it in found if 8 <= len(it.split()) <= 200 and sum(map(str.isalpha, it)) > 0.76 * len(it))
    random.Random(0).shuffle(prose)
    return prose


def seconds(*command, home, cache, release=None):
    """Times a new process. `cache` names a folder, which starts empty."""
    path = os.pathsep.join(filter(None, [release, os.environ.get("PYTHONPATH")]))
    caches = {name: str(Path(home, cache, name).absolute()) for name in CACHES}
    environment = os.environ | caches | {"PYTHONPATH": path}
    start = time.perf_counter()
    subprocess.run([sys.executable, *command], cwd=home, env=environment, check=True)
    return time.perf_counter() - start


def made(home, samples, release=None):
    """Runs the README's command. Gives its time, and that from a process's start to the first vector."""
    Path(home).mkdir()
    Path(home, "sentences.txt").write_text("\n".join(samples), "utf-8")
    command = f"-m tensoracle_cli optimize hf:{MODEL} --samples sentences.txt --min-row-cosine 0.995 -o best".split()
    times = [seconds(*command, home=home, cache="cache", release=release)]
    times.append(seconds("-c", FIRST_VECTOR, home=home, cache="empty", release=release))
    print(f"{home}: optimize took {times[0]:.0f} s, and the first vector {times[1]:.2f} s", flush=True)
    return np.array(times)


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare(texts):
    """This runs in a new process with an empty cache."""
    import tensoracle_cli

    models = [tensoracle_cli.load("best") for _ in range(7)]  # Each is timed once, so that none has met the words.
    unused = iter(models)
    model = next(unused)
    draw = random.Random(1)
    calls = [draw.sample(texts, draw.randint(1, 64)) for _ in range(5000)]
    times = [timed(lambda: model.predict(each)) for each in calls]  # noqa: B023
    print(
        f"5,000 calls of 1 to 64 texts: median {1e3 * statistics.median(times):.2f} ms, slowest {1e3 * max(times):.1f}"
    )

    import torch
    from sentence_transformers import SentenceTransformer

    peer = SentenceTransformer(MODEL, device="cuda", model_kwargs={"dtype": torch.float16})
    runs = {"ours": lambda: next(unused).predict(texts), "ours, again": lambda: model.predict(texts)}
    runs |= {size: lambda size=size: peer.encode(texts, batch_size=size) for size in (256, 1024, 4096)}
    rounds = [{name: timed(run) for name, run in runs.items()} for _ in range(3)]
    rates = {name: len(texts) / statistics.median(each[name] for each in rounds) for name in runs}
    best = max(rate for name, rate in rates.items() if isinstance(name, int))
    print(f"texts a second: {json.dumps({str(k): round(v) for k, v in rates.items()})}: {rates['ours'] / best:.1f}x")

    def one_at_a_time(answer):
        for text in texts[:500]:
            answer([text])

    each_alone = [lambda: one_at_a_time(next(unused).predict), lambda: one_at_a_time(peer.encode)]
    ours, theirs = 500 / np.median([list(map(timed, each_alone)) for _ in range(3)], axis=0)
    print(f"one a call: ours {ours:.0f} a second, the peer {theirs:.0f}: {ours / theirs:.1f}x")
    cosines = (model.predict(texts) * peer.float().encode(texts, batch_size=1024)).sum(1)
    print(f"the least cosine with the peer in fp32: {cosines.min():.6f}")


def main(release):
    texts = paragraphs()
    assert len(texts) >= COUNT + 240, len(texts)
    print(f"{statistics.fmean(len(text.split()) for text in texts):.0f} words a text", flush=True)
    Path("texts.json").write_text(json.dumps(texts[:COUNT]))
    ours = made("ours", texts[-240:])
    seconds("-W", "ignore", __file__, "--compare", "../texts.json", home="ours", cache="another")
    if release:
        shares = ours / made("release", texts[-240:], release)
        print(f"as shares of the release's times: optimize {shares[0]:.2f}, the first vector {shares[1]:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=os.path.abspath)
    parser.add_argument("--folder", help="Where to work. It is a temporary folder by default.")
    parser.add_argument("--compare", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.compare:
        compare(json.loads(given.compare.read_text()))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(given.folder or scratch)
            main(given.release)
