"""Timing a module in PyTorch on the GPU, in fp16: eager, and compiled in a CUDA graph for each shape.

Only a child process imports this.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from tensoracle_cli.arrays import Array
from tensoracle_cli.errors import summary

MASK = "attention_mask"
_LENGTH_UNIT = 16  # A compiled model's lengths are rounded up to this, so that a few graphs serve them all.
_MOST_STATIC_SHAPES = 4  # Each is compiled by itself. More are compiled once, for a range.
_WARMUP = 3

Batch = Mapping[str, Array]
Tensors = dict[str, Any]


def time_module(module: Any, batches: Sequence[Batch], runs: int) -> Iterator[tuple[str, list[float] | str]]:
    """Gives each way's name, with the milliseconds of `runs` inferences of each batch or why it has failed."""
    module = on_gpu(module, batches[0])
    for name, prepare in (("eager", eager), ("compiled", compiled)):
        try:
            yield name, [time for run in prepare(module, batches) for time in milliseconds(run, runs)]
        except Exception as error:
            yield name, summary(error)


def on_gpu(module: Any, batch: Batch) -> Any:
    torch.backends.cudnn.benchmark = True
    module = module.eval().requires_grad_(False).to("cuda", torch.float16)
    has_pictures = any(array.ndim == 4 for array in batch.values())
    return module.to(memory_format=torch.channels_last) if has_pictures else module


def eager(module: Any, batches: Sequence[Batch]) -> list[Callable[[], object]]:
    return [partial(module, **_tensors(batch)) for batch in batches]


def compiled(module: Any, batches: Sequence[Batch]) -> list[Callable[[], object]]:
    """A function for each batch that replays the graph of its shapes."""
    rounded = list(map(_rounded, batches))
    shapes = [tuple(array.shape for array in batch.values()) for batch in rounded]
    distinct = dict(zip(shapes, rounded, strict=True))
    module = torch.compile(module, dynamic=len(distinct) > _MOST_STATIC_SHAPES)
    replays = {shape: graphed(module, _tensors(batch)) for shape, batch in distinct.items()}
    return [replays[shape] for shape in shapes]


def graphed(function: Callable[..., Any], tensors: Tensors) -> Callable[[], object]:
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad(), torch.cuda.stream(stream):
        for _ in range(_WARMUP):
            function(**tensors)
        stream.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            outputs = function(**tensors)

    def replay() -> object:
        graph.replay()
        return function, tensors, outputs  # The graph uses their memory.

    return replay


def milliseconds(run: Callable[[], object], count: int) -> list[float]:
    """The time of each run between two CUDA events, after a warm-up."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times = []
    with torch.no_grad():
        for _ in range(_WARMUP + count):
            start.record()
            run()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
    return times[_WARMUP:]


def _rounded(batch: Batch) -> Batch:
    if MASK not in batch or any(array.shape != batch[MASK].shape or array.ndim != 2 for array in batch.values()):
        return batch
    return {name: np.pad(array, [(0, 0), (0, -array.shape[1] % _LENGTH_UNIT)]) for name, array in batch.items()}


def _tensors(batch: Batch) -> Tensors:
    tensors = {}
    for name, array in batch.items():
        tensor = torch.tensor(array, device="cuda")
        tensor = tensor.half() if tensor.is_floating_point() else tensor
        tensors[name] = tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
    return tensors
