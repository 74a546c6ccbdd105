"""Holding our whole pipeline to the library that a checkpoint was made for, on a few items.

Our reference shares the pipeline's prompts, tokens and pooling, so nothing else could see a fault in those.
The pipeline runs here on the PyTorch module, which the export is proved against in its turn.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from tensoracle_cli.arrays import Array
from tensoracle_cli.declaration import EngineIO, InputShape, TensorSpec
from tensoracle_cli.engine.profiles import Serving
from tensoracle_cli.engine.stepping import Stepper, StepResult
from tensoracle_cli.errors import TensoracleError, summary
from tensoracle_cli.hub import processors, settings
from tensoracle_cli.hub.file_names import MODULES
from tensoracle_cli.runtime.generation import generate_tokens
from tensoracle_cli.runtime.pipeline import Pipeline
from tensoracle_cli.runtime.program import Arrays, Program
from tensoracle_cli.sources.pytorch.checkpoint_files import Folders, is_sentence_model
from tensoracle_cli.sources.pytorch.exports import LibraryProof
from tensoracle_cli.sources.pytorch.proof import AGREEMENT
from tensoracle_cli.sources.pytorch.tracing.traceable import Traceable
from tensoracle_cli.tasks.opening import open_task
from tensoracle_cli.tasks.prompts import PromptEncoder
from tensoracle_cli.tasks.task import Detection, Embedding, Reranking, Task
from tensoracle_cli.tasks.texts import Texts
from tensoracle_cli.tasks.tokenization import cache_tokenization

_TEXTS = (
    "The cat sat on the mat.",
    " Où est le Café?  It's 12:30, a very good dog ran ",
    "a",
    "not a bad tree, " * 200,
)
_NEW_TOKENS = 6
Comparisons = Iterator[tuple[str, Any, Any]]  # What was compared, our answer, and the library's.


class _ModuleProgram(Program):
    """A PyTorch module as a program."""

    device = "cpu"

    def __init__(self, traceable: Traceable) -> None:
        self._module = traceable.module
        example = traceable.inputs(traceable.traced_sizes)
        inputs = {}
        profile = {}
        for name, tensor in example.items():
            axes = {at: traceable.axes[axis] for at, axis in traceable.axis_names[name].items()}
            sizes = [
                (axes[at].lowest, axes[at].default.max) if at in axes else (it, it)
                for at, it in enumerate(tensor.shape)
            ]
            lowest, highest = zip(*sizes, strict=True)
            profile[name] = InputShape.ranged(lowest, highest, highest)
            inputs[name] = TensorSpec(tensor.numpy().dtype, [-1 if at in axes else it for at, it in enumerate(lowest)])
        outputs = {name: TensorSpec(it.dtype, (-1, *it.shape[1:])) for name, it in self._submit(example)().items()}
        super().__init__(Serving(EngineIO(inputs, outputs), profile, [profile]), None)

    @property
    def stepper(self) -> Stepper:
        raise TypeError("this module has no KV cache")

    def _submit(self, inputs: Mapping[str, Any]) -> Callable[[], Arrays]:
        outputs = self._module(**{name: torch.as_tensor(array) for name, array in inputs.items()})
        return lambda: {name: tensor.numpy() for name, tensor in outputs.items()}

    def close(self) -> None:
        """The module is the caller's."""


class _Recomputing:
    """A stepper with no cache, which runs the whole text so far at each step."""

    capacity: int | None = None

    def __init__(self, model: Any) -> None:
        self._model = model
        self._tokens: list[int] = []

    def empty_cache(self, rows: int, positions: int) -> None:
        self._tokens = []

    def step(self, ids: Array, mask: Array, start: Array, *, with_logits: bool = False) -> StepResult:
        self._tokens += ids[0][mask[0] != 0].tolist()
        logits = self._model(input_ids=torch.tensor([self._tokens]), use_cache=False).logits.numpy()
        return StepResult(logits[:, -1].argmax(-1), logits[:, int(start[0]) :])


def prove_pipeline(traceable: Traceable, folders: Folders, task: type[Task]) -> LibraryProof:
    folder = folders.settings
    if not (processors.has_tokenizer(folder) or processors.has_image_processor(folder)):
        return LibraryProof()
    return _proof(_compare_pipeline(traceable, folders, task))


def prove_generation(model: Any, folders: Folders, positions: int) -> LibraryProof:
    has_tokenizer = processors.has_tokenizer(folders.settings)
    return _proof(_compare_generation(model, folders, positions)) if has_tokenizer else LibraryProof()


def _proof(comparisons: Comparisons) -> LibraryProof:
    try:
        with torch.no_grad():
            for what, ours, theirs in comparisons:
                if np.shape(ours) != np.shape(theirs):
                    return LibraryProof(f"{what} has shape {np.shape(ours)}, where it gives {np.shape(theirs)}")
                error = np.abs(np.subtract(ours, theirs))
                if not np.linalg.norm(error) <= AGREEMENT * np.linalg.norm(theirs) + 1e-6:
                    return LibraryProof(f"{what} is off by up to {error.max():.3g}")
    except TensoracleError:
        return LibraryProof()  # The pipeline refuses these items by itself, and will say why when it is used.
    except Exception as error:
        return LibraryProof(obstacle=summary(error))
    return LibraryProof()


def _compare_pipeline(traceable: Traceable, folders: Folders, kind: type[Task]) -> Comparisons:
    program = _ModuleProgram(traceable)
    task = open_task(folders.settings, program.serving, kind)
    processor = task.processor
    if isinstance(processor, Texts):  # Otherwise the command would import transformers again, to read it.
        cache_tokenization(processor.tokenization, folders.settings)
    is_of_sentences = is_sentence_model(folders.settings, kind) or isinstance(task, Reranking)
    if (
        isinstance(processor, Texts)
        and is_of_sentences
        and (not folders.adapter or (folders.adapter / MODULES).exists())
    ):
        yield from _compare_sentences(Pipeline(program, lambda: task), processor, folders)
        return
    if isinstance(processor, Texts):
        items: Sequence[Any] = (*_TEXTS, _TEXTS[:2])
        call = partial(
            processors.load_tokenizer(folders.settings), truncation=True, max_length=processor.settings.max_length
        )
    else:
        items = _pictures()
        call = processors.load_image_processor(folders.settings)
    prompt = processor.prompts.text_of(None) if isinstance(processor, Texts) else ""
    for item in items if not prompt else ():
        theirs = call(*item, return_tensors="np") if isinstance(item, tuple) else call(item, return_tensors="np")
        (ours,) = processor.encode([item], lambda _: "the item")
        for name in ours.arrays.keys() & theirs.keys():
            yield f"the input {name} from transformers' processor", ours.arrays[name].astype(float), theirs[name]
    if isinstance(task, Detection):
        yield from _compare_boxes(Pipeline(program, lambda: task), call, items[0])


def _compare_boxes(pipeline: Pipeline, processor: Any, picture: Any) -> Comparisons:
    outputs = {name: torch.from_numpy(it) for name, it in pipeline.run(pipeline.prepare([picture])).items()}
    (theirs,) = processor.post_process_object_detection(SimpleNamespace(**outputs), 0, [picture.size[::-1]])
    (ours,) = pipeline.predict([picture], confidence=0)
    for name in ("scores", "boxes"):
        yield f"the list of {name}", np.sort(ours[name], 0), np.sort(theirs[name].numpy(), 0)


def _compare_sentences(pipeline: Pipeline, processor: Texts, folders: Folders) -> Comparisons:
    import sentence_transformers

    is_embedding = isinstance(pipeline.task, Embedding)
    kind = sentence_transformers.SentenceTransformer if is_embedding else sentence_transformers.CrossEncoder
    options = {"dtype": torch.float32, "use_safetensors": True, "attn_implementation": "eager"}
    theirs = kind(
        str(folders.adapter or folders.weights),
        device="cpu",
        local_files_only=True,
        trust_remote_code=False,
        model_kwargs=options,
    )
    theirs.max_seq_length = min(theirs.max_seq_length, settings.USUAL_MAX_LENGTH)
    items = list(_TEXTS if is_embedding else zip(_TEXTS, _TEXTS[1:] + _TEXTS[:1], strict=True))
    for prompt in (None, *(name for name, text in processor.prompts.texts.items() if text)):
        expected = (theirs.encode if is_embedding else theirs.predict)(items, prompt_name=prompt, batch_size=1)
        ours = pipeline.predict(items, prompt=prompt)
        if isinstance(ours, np.ndarray):
            yield "an answer", ours, expected
        else:  # A cross-encoder with several classes.
            yield "a class", pipeline.run(pipeline.prepare(items))["logits"].argmax(1), expected.argmax(1)
        items = items[:2]


def _pictures() -> list[Any]:
    from PIL import Image

    random = np.random.default_rng(0)
    return [Image.fromarray(random.integers(256, size=(*size, 3), dtype=np.uint8)) for size in ((48, 64), (70, 40))]


def _compare_generation(model: Any, folders: Folders, positions: int) -> Comparisons:
    encoder = PromptEncoder(folders.settings)
    stops, rules, _ = encoder.decoding
    prompt = encoder.encode(_TEXTS[0], chat=False)
    count = min(_NEW_TOKENS, positions - len(prompt))
    ids = torch.tensor([prompt])
    made = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=count,
        eos_token_id=sorted(stops) or None,
    )
    (row,) = generate_tokens(_Recomputing(model), [prompt], count, positions, stops, rules).rows
    theirs = made[0, len(prompt) :].tolist()
    yield f"the text, {row.tokens} for `generate`'s {theirs},", float(row.tokens == theirs), 1.0
