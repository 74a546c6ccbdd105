"""The tasks, by transformers' names for them. A cache hit reads them, so NumPy is imported only where it is used."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from tensoracle_cli.declaration import EngineIO
from tensoracle_cli.errors import InputError, listing
from tensoracle_cli.hub import sentence_models
from tensoracle_cli.hub.file_names import CONFIG
from tensoracle_cli.hub.settings import own_settings, read_settings
from tensoracle_cli.tasks.processor import Processor

if TYPE_CHECKING:
    from tensoracle_cli.arrays import Array

    Answers = Array | list[Any]  # One for each item.

USUAL_CONFIDENCE = 0.25


class BatchResult(NamedTuple):
    """What a program gave for some items."""

    outputs: "Mapping[str, Array]"  # With a row for each item.
    is_real: "Array | None" = None  # For texts, items x positions. It is false at padding.
    by_position: Sequence[str] = ()  # The outputs that have those two axes first.
    details: Sequence[Any] = ()  # The processor's, for each item.


class Task:
    """A task that nothing more is known of. Its subclasses say how a checkpoint is loaded, and what its answers are."""

    name: ClassVar = "arrays"
    other_names: ClassVar[tuple[str, ...]] = ()
    heads: ClassVar[Mapping[str, str]] = {}  # A pattern for an architecture -> the class of transformers that loads it.
    outputs: ClassVar[tuple[str, ...]] = ("logits",)  # The plan has those of them that the model gives.
    limit: ClassVar = "--min-top1 0.98"  # The flags that suit it.
    has_maps: ClassVar = False  # Its outputs of four axes are batch x classes x height x width.
    options: ClassVar[tuple[str, ...]] = ()  # The keywords of `predict` that `decode` takes.

    def __init__(self, processor: Processor, folder: Path) -> None:
        """`folder` has the checkpoint's settings."""
        self.processor = processor
        self.folder = folder

    @cached_property
    def _config(self) -> Mapping[str, Any]:
        return read_settings(self.folder / CONFIG)

    @property
    def class_names(self) -> Sequence[str]:
        """The name of each class, by its number."""
        names = self._config.get("id2label") or {}
        return [str(names.get(str(number), "")) for number in range(1 + max(map(int, names), default=-1))]

    def decode(self, result: BatchResult, **options: Any) -> "Answers":
        """Give each item's outputs by name, cut to its own length."""
        rows = len(next(iter(result.outputs.values())))

        def own_part(name: str, row: int) -> "Array":
            values = result.outputs[name][row, ...]
            return (
                values[result.is_real[row]]
                if result.is_real is not None and name in result.by_position
                else values.copy()
            )

        return [{name: own_part(name, row) for name in result.outputs} for row in range(rows)]

    def comparable(self, outputs: "Mapping[str, Array]") -> "Mapping[str, Array]":
        """Give what two right runs of a network agree on. Rounding can reorder the rows of a sorted output."""
        return outputs

    def no_answers(self, io: EngineIO) -> "Answers":
        """Give the answers to no items. Their type is that of all answers."""
        return []


class Embedding(Task):
    name = "feature-extraction"
    other_names = ("embedding", "embeddings", "sentence-similarity", "image-feature-extraction", "encoder")
    heads: ClassVar = {r"(?<!LMHead)(?<!DoubleHeads)Model$|ForConditionalGeneration$": "AutoModel"}
    outputs = ("last_hidden_state", "pooler_output")
    limit = "--min-row-cosine 0.995"

    def decode(self, result: BatchResult, **options: Any) -> "Answers":
        from tensoracle_cli.metrics.embeddings import embeddings_in

        return embeddings_in(result.outputs, result.is_real)

    def no_answers(self, io: EngineIO) -> "Answers":
        import numpy as np

        outputs = {
            name: np.ones([1 if size < 0 else size for size in it.shape], "f") for name, it in io.outputs.items()
        }
        return self.decode(BatchResult(outputs, np.ones((1, 1), bool) if self.processor.noun == "text" else None))[:0]


class Classification(Task):
    """The answers of a classifier, as transformers' pipelines give them."""

    def decode(self, result: BatchResult, **options: Any) -> "Answers":
        from tensoracle_cli.tasks.scores import best_classes

        return best_classes(result.outputs["logits"], self._config)


class TextClassification(Classification):
    name = "text-classification"
    other_names = ("sequence-classification", "text-ranking")
    heads: ClassVar = {"ForSequenceClassification$": "AutoModelForSequenceClassification"}
    limit = "--min-top1 0.99, or with labels --label COLUMN --max accuracy_drop=0.01"


class Reranking(TextClassification):
    """A classifier of texts that gives one score."""

    limit = "--group COLUMN --min rank_agreement=0.97"

    @cached_property
    def _activation(self) -> str:
        return sentence_models.score_activation(self.folder)

    def decode(self, result: BatchResult, **options: Any) -> "Answers":
        from tensoracle_cli.tasks.scores import activated

        return activated(result.outputs["logits"][:, 0], self._activation)

    def no_answers(self, io: EngineIO) -> "Answers":
        import numpy as np

        return np.empty(0, np.float32)


class TokenClassification(Task):
    name = "token-classification"
    heads: ClassVar = {"ForTokenClassification$": "AutoModelForTokenClassification"}


class QuestionAnswering(Task):
    name = "question-answering"
    heads: ClassVar = {"ForQuestionAnswering$": "AutoModelForQuestionAnswering"}
    outputs = ("start_logits", "end_logits")


class Generation(Task):
    name = "text-generation"
    other_names = ("causal-lm",)
    heads: ClassVar = {"ForCausalLM$|LMHeadModel$": "AutoModelForCausalLM"}
    limit = "--max perplexity_ratio=1.02"


class ImageClassification(Classification):
    name = "image-classification"
    heads: ClassVar = {"ForImageClassification(WithTeacher)?$": "AutoModelForImageClassification"}


class Detection(Task):
    name = "object-detection"
    heads: ClassVar = {"ForObjectDetection$": "AutoModelForObjectDetection"}
    outputs = ("logits", "pred_boxes")
    limit = "--min map_agreement=0.95, or with labels --annotations PATH --max map_drop=0.005"
    options = ("confidence",)

    @cached_property
    def _keeps_every_query(self) -> bool:
        return self._config.get("model_type", "").startswith(("rt_detr", "d_fine", "deim", "pp_doclayout"))

    def decode(self, result: BatchResult, **options: Any) -> "Answers":
        from tensoracle_cli.tasks.boxes import checked_confidence

        confidence = checked_confidence(options.get("confidence", USUAL_CONFIDENCE))
        return self._detections(result, confidence)

    def _detections(self, result: BatchResult, confidence: float) -> list[Any]:
        from tensoracle_cli.tasks.boxes import detr_detections

        logits = result.outputs["logits"]
        has_softmax = logits.shape[2] == (len(self.class_names) or 2) + 1
        most = None if has_softmax else logits.shape[1] if self._keeps_every_query else 100
        pictures = zip(logits, result.outputs["pred_boxes"], result.details, strict=True)
        return [detr_detections(*each, most, confidence) for each in pictures]

    def comparable(self, outputs: "Mapping[str, Array]") -> "Mapping[str, Array]":
        import numpy as np

        if not (self._keeps_every_query or self._config.get("two_stage")):
            return outputs
        return {name: np.sort(array, 1) for name, array in outputs.items()}


class YoloDetection(Detection):
    """A detector that Ultralytics has exported."""

    @cached_property
    def _settings(self) -> Any:
        letterbox: Any = getattr(self.processor, "real", self.processor)
        return letterbox.settings

    @property
    def class_names(self) -> Sequence[str]:
        return self._settings.names

    def _detections(self, result: BatchResult, confidence: float) -> list[Any]:
        from tensoracle_cli.tasks.boxes import yolo_detections

        name, output = next(iter(result.outputs.items()))
        return yolo_detections(name, output, self.processor, result.details, confidence)  # type: ignore[arg-type]

    def comparable(self, outputs: "Mapping[str, Array]") -> "Mapping[str, Array]":
        import numpy as np

        from tensoracle_cli.tasks.boxes import CANDIDATES

        if CANDIDATES in outputs:  # Of classes that tie, an engine may take any.
            return {CANDIDATES: outputs[CANDIDATES][:, :5]}
        if not (self._settings.has_final_boxes or self._settings.is_detr):
            return outputs
        return {name: np.sort(array[..., 4], 1) for name, array in outputs.items()}


class Segmentation(Task):
    name = "image-segmentation"
    other_names = ("semantic-segmentation",)
    heads: ClassVar = {
        "ForSemanticSegmentation$": "AutoModelForSemanticSegmentation",
        "For(Universal|Instance)Segmentation$": "AutoModelForUniversalSegmentation",
        "ForSegmentation$": "AutoModelForImageSegmentation",
    }
    outputs = ("logits", "pred_boxes", "pred_masks", "class_queries_logits", "masks_queries_logits")
    limit = "--min-top1 0.99, or with masks --annotations FOLDER --max miou_drop=0.005"
    has_maps = True

    def decode(self, result: BatchResult, **options: Any) -> "Answers":
        """Give each picture's map of classes. A model that gives masks for queries has its arrays."""
        import numpy as np

        from tensoracle_cli.metrics.maps import class_map
        from tensoracle_cli.tasks.scores import finite

        scores = next(iter(result.outputs.values())) if len(result.outputs) == 1 else result.outputs.get("logits")
        if scores is None or scores.ndim != 4:
            return super().decode(result)
        scores = np.moveaxis(scores, own_settings(self.folder).get("class_axis", 1), 1)
        sizes = map(self.processor.size_of, result.details)
        return [class_map(finite(each), size or each.shape[1:]) for each, size in zip(scores, sizes, strict=True)]


class UserTask(Task):
    """A task whose answers the user's own `decode` gives."""

    def decode(self, result: BatchResult, **options: Any) -> "Answers":
        answer = self.processor.answer  # type: ignore[attr-defined]
        return [answer(outputs, *item) for outputs, item in zip(super().decode(result), result.details, strict=True)]


class SpeechRecognition(Task):
    name = "automatic-speech-recognition"
    other_names = ("ctc",)
    heads: ClassVar = {"ForCTC$": "AutoModelForCTC"}
    limit = "--min-top1 0.99"


TASKS = (
    *(Embedding, TextClassification, TokenClassification, QuestionAnswering, Generation),
    *(ImageClassification, Detection, Segmentation, SpeechRecognition),
)
_THE_LIST = f"The tasks are: {listing(task.name for task in TASKS)}."


def named_task(name: str) -> type[Task]:
    for task in TASKS:
        if name in (task.name, *task.other_names):
            return task
    raise InputError(f"there is no task {name!r}", hint=_THE_LIST)


def own_task(folder: Path, name: str) -> type[Task]:
    """The task of a checkpoint's own head. An encoder-decoder that generates gives its encoder."""
    config = read_settings(folder / CONFIG)
    architecture = architecture_of(config)
    if sentence_models.is_cross_encoder(folder):
        return TextClassification
    if sentence_models.modules_of(folder) or not architecture:
        return Embedding
    generates_otherwise = architecture.endswith("ForConditionalGeneration") and not config.get("is_encoder_decoder")
    for task in TASKS:
        if any(re.search(pattern, architecture) for pattern in task.heads) and not generates_otherwise:
            return task
    raise InputError(
        f"{name} is a {architecture}, and its task is not supported",
        hint=f"{_THE_LIST} `--task {Embedding.name}` takes the model without its head.",
    )


def architecture_of(config: Mapping[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def loader_of(task: type[Task], config: Mapping[str, Any]) -> str:
    """The name of the class that loads a checkpoint for a task."""
    fitting = (loader for pattern, loader in task.heads.items() if re.search(pattern, architecture_of(config)))
    return next(fitting, next(iter(task.heads.values())))


def suggested_limit(task: type[Task], folder: Path) -> str:
    gives_one_score = len(read_settings(folder / CONFIG).get("id2label") or ()) == 1
    return Reranking.limit if task is TextClassification and gives_one_score else task.limit
