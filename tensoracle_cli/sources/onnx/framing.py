"""--frame: nodes before a model that do its processor's work on uint8 frames, and after it a choice of classes."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tensoracle_cli.errors import InputError, UnsupportedError
from tensoracle_cli.hub import processors
from tensoracle_cli.process.jobs import in_child
from tensoracle_cli.sources.onnx.editing import is_standard
from tensoracle_cli.tasks.boxes import CANDIDATES, class_step
from tensoracle_cli.tasks.frames import FRAMES
from tensoracle_cli.tasks.letterbox import GREY, Fit, YoloSettings

_LOWEST_OPSET = 11


class Framing(NamedTuple):
    size: tuple[int, int]  # A frame's height and width.
    processor: Path | None  # One of transformers'. A YOLO file needs none.
    takes_frames: bool  # Otherwise only the outputs change, as for the reference.


class _Steps(NamedTuple):
    """What a processor does to a frame."""

    crop: Fit  # The part of the frame that is kept.
    fit: Fit  # Where that goes on the canvas.
    canvas: Sequence[int]
    gains: Sequence[float]  # For each channel.
    offsets: Sequence[float]
    channels: Sequence[int] = (0, 1, 2)
    smooths: bool = False  # It averages the pixels that it shrinks.


def _measured_steps(folder: Path, size: tuple[int, int]) -> Iterator[_Steps]:
    """Find out what an image processor does by giving it plain colours and ramps. Its settings do not say it all."""
    processors.do_without_torch()
    processor = processors.load_image_processor(folder)

    def processed(pixels: Any) -> Any:
        frame = np.broadcast_to(np.rint(pixels), (*size, 3)).astype(np.uint8)
        return processor([frame], return_tensors="np", input_data_format="channels_last")["pixel_values"][0]

    black, white, coloured = (processed(colour) for colour in (0, 255, [0, 100, 200]))
    if black.ndim != 3 or len(black) != 3 or max(np.ptp(each, (1, 2)).max() for each in (black, white)) > 1e-5:
        raise UnsupportedError("--frame follows a processor that resizes, crops and normalizes, and this one does more")
    offsets = black[:, 0, 0]
    gains = (white[:, 0, 0] - offsets) / 255
    channels = np.rint((coloured[:, 0, 0] - offsets) / gains / 100).astype(int)
    spans = []
    for axis, length in enumerate(size):
        ramp = (255 * (np.arange(length) + 0.5) / length).reshape((-1, 1, 1)[: 3 - axis])
        places = (processed(ramp)[0].mean(1 - axis) - offsets[0]) / gains[0] / 255 * length
        step, first = np.polyfit(np.arange(len(places)) + 0.5, places, 1)
        is_whole = step * len(places) > 0.99 * length
        spans.append((0, length) if is_whole else (max(round(first), 0), round(step * len(places))))
    (top, height), (left, width) = spans
    canvas = black.shape[1:]
    yield _Steps(Fit(top, left, height, width), Fit(0, 0, *canvas), canvas, gains, offsets, channels.tolist(), True)


def _steps(framing: Framing, yolo: YoloSettings | None) -> _Steps:
    if yolo and not framing.processor:
        fit = Fit.of(framing.size, yolo.size, stretches=yolo.is_detr)
        return _Steps(Fit(0, 0, *framing.size), fit, yolo.size, [1 / 255] * 3, [0] * 3)
    if not (framing.processor and processors.has_image_processor(framing.processor)):
        hint = "It takes a file by Ultralytics, or a model with an image processor, which --frame-processor can name."
        raise InputError("--frame needs to know how the model's pictures are prepared", hint=hint)
    (steps,) = in_child("measuring the image processor", _measured_steps, framing.processor, framing.size)
    return steps


class _Writer:
    def __init__(self, model: Any, prefix: str) -> None:
        self._model = model
        self._prefix = prefix
        self.nodes: list[Any] = []

    def constant(self, values: Any, dtype: type = np.int64) -> str:
        name = f"{self._prefix}constant{len(self._model.graph.initializer)}"
        self._model.graph.initializer.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def add(self, op_type: str, *inputs: str, count: int = 1, **attributes: Any) -> Any:
        name = f"{self._prefix}{op_type.lower()}{len(self.nodes)}"
        outputs = [f"{name}:{at}" for at in range(count)]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, name, **attributes))
        return outputs if count > 1 else outputs[0]

    def slice(self, x: str, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int]) -> str:
        return self.add("Slice", x, *map(self.constant, (starts, ends, axes)))


def add_frames(model: Any, framing: Framing, yolo: YoloSettings | None) -> None:
    if next((each.version for each in model.opset_import if is_standard(each)), 1) < _LOWEST_OPSET:
        raise UnsupportedError(f"--frame needs a file of opset {_LOWEST_OPSET} or later")
    if framing.takes_frames:
        _add_processor(model, framing.size, _steps(framing, yolo))
    if yolo and yolo.task == "detect" and not (yolo.has_final_boxes or yolo.is_detr):
        _add_choice(model, yolo)


def _add_processor(model: Any, size: tuple[int, int], steps: _Steps) -> None:
    graph = model.graph
    stored = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in stored]
    pixels = next((value for value in inputs if len(value.type.tensor_type.shape.dim) == 4), None)
    if pixels is None or {value.name for value in inputs} - {pixels.name, "pixel_mask"}:
        raise InputError("--frame takes a model whose only input is a batch of pictures")
    batch, *sizes = pixels.type.tensor_type.shape.dim
    if any(axis.dim_value not in (0, needed) for axis, needed in zip(sizes, (3, *steps.canvas), strict=True)):
        raise InputError(
            f"the processor makes RGB pictures of {steps.canvas[1]}x{steps.canvas[0]}, which the model does not take"
        )
    write = _Writer(model, "frame/")
    crop, fit = steps.crop, steps.fit
    x = write.add("Transpose", write.add("Cast", FRAMES, to=TensorProto.FLOAT), perm=(0, 3, 1, 2))
    if (crop.height, crop.width) != size:
        x = write.slice(x, (crop.top, crop.left), (crop.top + crop.height, crop.left + crop.width), (2, 3))
    window = [
        max(1, round(whole / part)) if steps.smooths else 1 for whole, part in zip(crop[2:], fit[2:], strict=True)
    ]
    if max(window) > 1:
        pads = [*((each - 1) // 2 for each in window), *(each // 2 for each in window)]
        x = write.add("AveragePool", x, kernel_shape=window, pads=pads)
    rows = write.slice(write.add("Shape", FRAMES), [0], [1], [0])
    wanted = write.add("Concat", rows, write.constant([3, fit.height, fit.width]), axis=0)
    if crop[2:] != fit[2:]:
        nothing = write.constant([], np.float32)
        x = write.add("Resize", x, nothing, nothing, wanted, mode="linear")
    if list(fit[2:]) != list(steps.canvas):
        after = [steps.canvas[0] - fit.top - fit.height, steps.canvas[1] - fit.left - fit.width]
        x = write.add(
            "Pad", x, write.constant([0, 0, fit.top, fit.left, 0, 0, *after]), write.constant(GREY, np.float32)
        )
    if list(steps.channels) != [0, 1, 2]:
        x = write.add("Gather", x, write.constant(steps.channels), axis=1)
    x = write.add("Mul", x, write.constant(np.reshape(steps.gains, (3, 1, 1)), np.float32))
    if np.any(steps.offsets):
        x = write.add("Add", x, write.constant(np.reshape(steps.offsets, (3, 1, 1)), np.float32))
    for value in inputs:
        made = x
        if value is not pixels:
            made = write.add(
                "Expand", write.constant(1), write.add("Concat", rows, write.constant(steps.canvas), axis=0)
            )
        write.add("Cast", made, to=value.type.tensor_type.elem_type)
        write.nodes[-1].output[0] = value.name
    frames = helper.make_tensor_value_info(
        FRAMES, TensorProto.UINT8, [batch.dim_value or batch.dim_param or "batch", *size, 3]
    )
    for value in inputs:
        graph.input.remove(value)
    graph.input.insert(0, frames)
    for node in reversed(write.nodes):
        graph.node.insert(0, node)


def _add_choice(model: Any, yolo: YoloSettings) -> None:
    """Keep only the best class of each raw box. The whole output is slow to copy and search.

    The boxes keep their places. Ranked by score, they would change places at any rounding, and could not be compared.
    """
    graph = model.graph
    write = _Writer(model, "choice/")
    raw = write.add("Cast", graph.output[0].name, to=TensorProto.FLOAT)
    scores, labels = write.add(
        "TopK", write.slice(raw, [4], [4 + len(yolo.names)], [1]), write.constant([1]), axis=1, count=2
    )
    step = write.constant(class_step(len(yolo.names)), np.float32)
    classes = write.add("Mul", write.add("Cast", labels, to=TensorProto.FLOAT), step)
    write.add("Concat", write.slice(raw, [0], [4], [1]), scores, classes, axis=1)
    write.nodes[-1].output[0] = CANDIDATES
    graph.node.extend(write.nodes)
    del graph.output[:]
    graph.output.append(helper.make_tensor_value_info(CANDIDATES, TensorProto.FLOAT, [None, 6, None]))
