"""`generate`: continuing prompts with a language model, at one precision or several."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from tensoracle_cli.engine.device import Device, choose_device
from tensoracle_cli.errors import InputError
from tensoracle_cli.hub.extras import require_extra
from tensoracle_cli.hub.settings import USUAL_BATCH_SIZE
from tensoracle_cli.ir import steps
from tensoracle_cli.ir.precision import FP32, AnyPrecision
from tensoracle_cli.model.config_file import Setup
from tensoracle_cli.model.model import LoadedModel
from tensoracle_cli.model.ranges import with_default_batch
from tensoracle_cli.model.sampling import processor_of
from tensoracle_cli.oracle.backend import Backend
from tensoracle_cli.oracle.evaluate import Oracle
from tensoracle_cli.plans.programs import program_for
from tensoracle_cli.process import progress
from tensoracle_cli.process.jobs import in_child
from tensoracle_cli.process.listener import Listener
from tensoracle_cli.runtime.engines import running
from tensoracle_cli.runtime.generation import Continuation, Generated, generate_tokens, require_room
from tensoracle_cli.runtime.program import Program
from tensoracle_cli.samples.opening import find_processor
from tensoracle_cli.samples.options import SampleOptions
from tensoracle_cli.samples.raw import rows, tables
from tensoracle_cli.samples.samples import Samples
from tensoracle_cli.ship.shipped import Shipped
from tensoracle_cli.tasks.logit_rules import choose_token
from tensoracle_cli.tasks.prompts import encode_without_torch

_WARM_UP_TOKENS = 4  # A plan compiles its kernels, and makes its CUDA graph, in its first steps.


@dataclass(frozen=True)
class Request:
    prompts: Sequence[str]
    data: SampleOptions
    precisions: Sequence[AnyPrecision]
    max_tokens: int
    chat: bool


@dataclass
class Completion:
    prompt: str
    text: str
    tokens: list[int]
    ending: str | None
    first_difference: int | None = None  # The first of its tokens that is not fp32's.
    text_in_common: str = ""  # That of the tokens before it.


@dataclass
class Completions:
    completions: list[Completion] = field(default_factory=list)
    tokens_per_second: float | None = None  # After the first token, in all the rows. The oracle has no times.
    first_token_ms: float | None = None


@dataclass
class Result:
    source: Path
    device: Device
    precisions: dict[str, Completions] = field(default_factory=dict)
    context: int = 0


Watcher = Callable[[Sequence[Completion], int], None]  # It gets the completions so far, and how many there will be.


def generate(
    setup: Setup, request: Request, asked: str, backend: Backend, listener: Listener, watch: Watcher | None = None
) -> Result:
    """With a watcher the text is the result, and no pass of fp32 is made to find where it differs."""
    names, texts = _prompts(request)
    source = replace(setup.source, generates=True)
    source.files(setup.config.scales)
    if source.checkpoint:
        _ = source.checkpoint.task  # It refuses a model that cannot generate, before a tokenizer is missed.
    precisions = request.precisions or [FP32]
    result = Result(source.path, choose_device(asked, source.target(), precisions, backend))
    writer = _Writer(processor_of(source, request.data), request, names, texts, listener)
    if source.checkpoint and not request.data.processor:
        source.checkpoint.require_same_answers(source.target().load(), listener)
    config = with_default_batch(Setup(source, setup.config), writer.most_rows).config
    for precision in precisions:
        step = Setup(source, config.at(precision))
        with program_for(step, Samples(), result.device, listener, backend=backend) as program:
            result.precisions[str(precision)] = writer.complete(program, watch)
            result.context = program.serving.context or 0

    @cache
    def fp32_oracle() -> Oracle:
        variant = LoadedModel(source, source.target(), Samples()).at(config.at(FP32))
        return variant.oracle_program(backend=backend).oracle

    for name, found in result.precisions.items() if watch is None else ():
        if name != str(FP32):
            writer.find_differences(found, result.precisions.get(str(FP32)), fp32_oracle)
    return result


def generate_shipped(
    shipped: Shipped, request: Request, asked: str, listener: Listener, watch: Watcher | None
) -> Result:
    """Generate with a folder of `optimize`'s, or a plan."""
    names, texts = _prompts(request)
    device, program = shipped.open(asked)
    with program:
        if not program.serving.context:
            raise InputError(f"{shipped.path} does not generate", hint="Make it with --generate.")
        writer = _Writer(find_processor(request.data, [shipped.path]), request, names, texts, listener)
        return Result(
            shipped.path, device, {str(program.precision): writer.complete(program, watch)}, program.serving.context
        )


def _prompts(request: Request) -> tuple[list[str], list[str]]:
    """Each prompt's name in a message, and its text."""
    data = request.data
    if data.inputs or data.label or data.group or data.max_length or data.prompt_name or data.columns[1:]:
        raise InputError(
            "generate takes prompts, so no --input, --label, --group, --max-length, --prompt-name or second --column"
        )
    if bool(request.prompts) == bool(data.path):
        raise InputError("generate needs either --prompt TEXT or --samples FILE")
    require_extra("samples", "reading a prompt")
    if data.path is None:
        if data.columns:
            raise InputError("--column goes with --samples")
        names = [f"prompt {number}" for number in range(1, len(request.prompts) + 1)]
        return names if names[1:] else ["the prompt"], list(request.prompts)
    if data.path.suffix.lower() not in tables.READERS:
        raise InputError(f"--samples takes a .txt, .jsonl, .csv or .tsv file of prompts here, and {data.path} is none")
    found = list(rows.table_rows(data.path, data, None))
    if len(found[0].values) > 1:
        raise InputError(f"{data.path} has pairs of texts, and a prompt is one", hint="Pass --column NAME.")
    return [row.place for row in found], [row.values[0] for row in found]


class _Writer:
    """Continues the same prompts with any program."""

    def __init__(
        self, processor: Path, request: Request, names: Sequence[str], texts: Sequence[str], listener: Listener
    ) -> None:
        (encoded,) = in_child("reading the prompts", encode_without_torch, processor, texts, request.chat)
        self._prompts, self._decoding = encoded
        self.most_rows = min(request.data.batch_size or USUAL_BATCH_SIZE, len(texts))
        self._max_tokens = request.max_tokens
        self._names = names
        self._texts = texts
        self._listener = listener

    def complete(self, program: Program, watch: Watcher | None) -> Completions:
        context = program.serving.context or 0
        for name, tokens in zip(self._names, self._prompts, strict=True):
            require_room(len(tokens), context, name)
        on_gpu = program.device == "gpu"
        with running(program.precision) if on_gpu else nullcontext():
            for _ in range(2 * on_gpu):
                generate_tokens(program.stepper, [[0, 0]], _WARM_UP_TOKENS, context)
            found = Completions()
            batches = list(self._batches(program, found.completions, watch))
        if on_gpu:
            found.first_token_ms = 1e3 * statistics.median(each.first_token_seconds for each in batches)
            later_tokens = sum(len(each.tokens) - 1 for each in found.completions)
            found.tokens_per_second = later_tokens / sum(each.later_seconds for each in batches) or None
        if overflow := program.first_overflow():
            self._listener.warn(f"in {program.precision}, {overflow}")
        for name, completion in zip(self._names, found.completions, strict=True):
            if completion.ending == "full_cache":
                self._listener.note(f"note: the text for {name} ends as the cache of {context:,} positions is full")
        return found

    def _batches(self, program: Program, done: list[Completion], watch: Watcher | None) -> Iterator[Generated]:
        """Generate a batch at a time, and add its completions to `done`."""
        size = min(program.serving.profile[steps.IDS].max[0], self.most_rows)
        context = program.serving.context or 0
        stops, rules, _ = self._decoding

        def show(advance: Callable[[], None], batch: Sequence[Continuation]) -> None:
            advance()
            if watch:
                watch([*done, *self._completions(len(done), batch)], len(self._texts))

        for first in range(0, len(self._texts), size):
            prompts = self._prompts[first : first + size]
            with progress.counting("tokens", self._max_tokens, has_bar=watch is None) as advance:
                seen = partial(show, advance)
                batch = generate_tokens(program.stepper, prompts, self._max_tokens, context, stops, rules, seen)
            done += self._completions(first, batch.rows)
            yield batch

    def _completions(self, first: int, batch: Sequence[Continuation]) -> list[Completion]:
        return [
            Completion(text, self._decoding.text_after(prompt, row.tokens), row.tokens, row.ending)
            for text, prompt, row in zip(self._texts[first:], self._prompts[first:], batch, strict=False)
        ]

    def find_differences(self, found: Completions, fp32: Completions | None, oracle: Callable[[], Oracle]) -> None:
        """Where fp32 was not asked for, one pass of its oracle over a text tells which tokens it would have chosen."""
        for index, (prompt, completion) in enumerate(zip(self._prompts, found.completions, strict=True)):
            theirs = fp32.completions[index].tokens if fp32 else self._choices_of(oracle(), prompt, completion.tokens)
            pairs = enumerate(zip(completion.tokens, theirs, strict=False))
            completion.first_difference = next((at for at, (ours, other) in pairs if ours != other), None)
            in_common = completion.tokens[: completion.first_difference]
            completion.text_in_common = self._decoding.text_after(prompt, in_common)

    def _choices_of(self, oracle: Oracle, prompt: list[int], tokens: list[int]) -> list[int]:
        ids = np.array([prompt + tokens[:-1]], oracle.graph.io.inputs[steps.IDS].dtype)
        logits = oracle.run({steps.IDS: ids, steps.MASK: np.ones_like(ids)})[steps.LOGITS][0, -len(tokens) :]
        return [choose_token(each, prompt, tokens[:at], self._decoding.rules) for at, each in enumerate(logits)]
