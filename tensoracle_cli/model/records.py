"""What a result was made from, so that a later one can be compared with it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from tensoracle_cli import __version__
from tensoracle_cli.arrays import Array
from tensoracle_cli.cache import digest
from tensoracle_cli.model.model import Model


@dataclass(frozen=True)
class Record:
    command: str
    versions: dict[str, str]
    digests: dict[str, str]


def digest_of_arrays(arrays: Mapping[str, Array]) -> str:
    """It goes by their values, so the same arrays saved again have the same digest."""
    described = {}
    for name, array in arrays.items():
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        described[name] = [array.dtype.name, array.shape, digest.of_bytes(content)]
    return digest.of_json(described)


def record_of(command: str, model: Model, data: Iterable[Mapping[str, Array]], masks: Iterable[str] = ()) -> Record:
    arrays = list(map(digest_of_arrays, data))
    shaping = [model.file_digests, model.source.settings, list(map(str, model.rules)), str(model.source.sums)]
    return Record(
        command,
        {"tensoracle": __version__, "library": str(model.target.library)},
        {"model": digest.of_json(shaping), "data": digest.of_json([arrays, list(masks)])},
    )
