"""`predict`: from a file of texts or a folder of pictures to a file of answers, a part at a time."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tensoracle_cli.engine.device import Device
from tensoracle_cli.errors import ExecutionError, InputError
from tensoracle_cli.files import is_stream, require_writable, whole_file
from tensoracle_cli.process import progress
from tensoracle_cli.process.listener import Listener
from tensoracle_cli.runtime.prediction import Placed
from tensoracle_cli.samples.options import SampleOptions
from tensoracle_cli.ship.opening import open_pipeline
from tensoracle_cli.ship.shipped import Shipped, open_items


@dataclass(frozen=True)
class Predicted:
    device: Device
    precision: str | None
    task: str
    noun: str
    count: int
    path: Path


def predict(
    folder: Path, data: SampleOptions, path: Path, asked: str, options: Mapping[str, Any], listener: Listener
) -> Predicted:
    """`options` are the task's own."""
    is_array = path.suffix.lower() == ".npy"
    if not (is_array or path.suffix.lower() == ".jsonl" or is_stream(path)):
        raise InputError(f"-o must end in .npy or .jsonl, and {path} does not")
    if not folder.is_dir():
        raise InputError(f"{folder} is no folder", hint="`predict` takes the folder that `optimize -o` wrote.")
    require_writable(path)
    device, program = Shipped(folder).open(asked)
    with open_pipeline(folder, device.kind, program, trust_code=data.trust_code) as pipeline:
        task = pipeline.task
        if is_array and (isinstance(pipeline.no_answers(), list) or is_stream(path)):
            raise InputError(f"the answers of {task.name} cannot be written to {path} as one array", hint="Use .jsonl.")
        items = open_items(data, task.processor, listener)
        parts = pipeline.predict_each(_noting_gaps(items, data, listener), data.prompt_name, options, listener.warn)
        with progress.step(f"predicting the {task.processor.noun}s in {data.path}"), whole_file(path) as file:
            count = (_write_array if is_array else _write_lines)(parts, file)
    return Predicted(device, pipeline.precision, task.name, task.processor.noun, count, path)


def _noting_gaps(items: Iterable[Placed], data: SampleOptions, listener: Listener) -> Iterator[Placed]:
    """Warn where a blank line puts the answers out of step with the lines of a text file."""
    assert data.path
    is_in_step = data.path.suffix.lower() == ".txt"
    for number, item in enumerate(items, 1):
        if is_in_step and not item.place.endswith(f":{number}"):
            listener.warn(f"blank lines get no answer, so answer {number:,} is that of {item.place}")
            is_in_step = False
        yield item


def _write_array(parts: Iterable[Any], file: BinaryIO) -> int:
    """NumPy leaves room in a header for the first axis to grow, so it is written again once the count is known."""
    count = 0
    for part in parts:
        if not np.isfinite(part).all():
            raise _not_finite(count + int(np.argwhere(~np.isfinite(part))[0, 0]))
        count += len(part)
        file.seek(0)
        header = np.lib.format.header_data_from_array_1_0(part) | {"shape": (count, *part.shape[1:])}
        np.lib.format.write_array_header_1_0(file, header)
        file.seek(0, 2)
        file.write(part)
    return count


def _write_lines(parts: Iterable[Any], file: BinaryIO) -> int:
    count = 0
    for part in parts:
        for answer in part:
            try:
                line = json.dumps(answer, default=_plain, allow_nan=False, ensure_ascii=False)
            except ValueError:
                raise _not_finite(count) from None
            file.write(line.encode(errors="backslashreplace") + b"\n")
            count += 1
    return count


def _plain(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise InputError(f"an answer has a {type(value).__name__}, which JSON cannot hold")
    return value.tolist()


def _not_finite(index: int) -> ExecutionError:
    hint = "`check FOLDER` on the same samples shows where it overflows."
    return ExecutionError(f"answer {index + 1:,} has values that are not finite, so nothing was written", hint=hint)
