"""The one loop that generates, greedily, with the oracle or an engine."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from tensoracle_cli.errors import InputError
from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.ir.steps import PREFILL_CHUNK
from tensoracle_cli.model.memory_estimate import memory_bytes
from tensoracle_cli.oracle.backend import CPU, Backend
from tensoracle_cli.oracle.constant_cache import ConstantCache
from tensoracle_cli.oracle.evaluate import Oracle
from tensoracle_cli.oracle.stepping import OracleStepper, Stepper, prefill


@dataclass
class Continuation:
    tokens: list[int] = field(default_factory=list)  # The new ones, with any stop token.
    ending: str | None = None  # "stop", "max_tokens" or "full_cache".


@dataclass
class Generated:
    rows: list[Continuation]
    first_token_seconds: float
    later_seconds: float  # For all the other tokens.


def oracle_stepper(graph: Graph, backend: Backend = CPU) -> OracleStepper:
    """Every step reads all the weights, so they are kept folded, in up to half of the memory."""
    budget = memory_bytes() // 2 if backend.kind == "cpu" else None
    return OracleStepper(Oracle(graph, backend=backend, kept=ConstantCache(backend, budget)))


def require_room(length: int, context: int, what: str) -> None:
    if length > context:
        raise InputError(
            f"{what} has {length:,} tokens, and the KV cache has {context:,} positions",
            hint="Shorten it, or give --context more, if the model takes them.",
        )
    if not length:
        raise InputError(f"{what} gives no tokens")


def generate_tokens(
    stepper: Stepper,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    context: int,
    stops: Collection[int] = (),
    watch: Callable[[Sequence[Continuation]], None] = lambda _: None,
) -> Generated:
    """Continue a batch of prompts that each fit the cache. `watch` sees the rows after each step."""
    began = time.perf_counter()
    lengths = np.array(list(map(len, prompts)))
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(prompts)
    stepper.empty_cache(len(prompts), min(context, int(lengths.max()) + max_tokens))
    by_chunk = np.array([each.next_token for each in prefill(stepper, ids, mask)])
    tokens = by_chunk[(lengths - 1) // PREFILL_CHUNK, np.arange(len(prompts))]
    first = time.perf_counter()
    rows = [Continuation() for _ in prompts]
    start = lengths - 1  # Where each row's latest token is in the cache.
    ones = np.ones((len(rows), 1), np.int64)
    while True:
        for at, (row, token) in enumerate(zip(rows, tokens.tolist(), strict=True)):
            if row.ending is None:
                row.tokens.append(token)
                row.ending = _ending(row, start[at] + 1 == context, max_tokens, stops)
                start[at] += row.ending is None  # A row that has ended goes on writing one slot, which nothing reads.
        watch(rows)
        if all(row.ending for row in rows):
            return Generated(rows, first - began, time.perf_counter() - first)
        tokens = stepper.step(tokens[:, None], ones, start).next_token


def _ending(row: Continuation, is_full: bool, max_tokens: int, stops: Collection[int]) -> str | None:
    if row.tokens[-1] in stops:
        return "stop"
    if len(row.tokens) == max_tokens:
        return "max_tokens"
    return "full_cache" if is_full else None
