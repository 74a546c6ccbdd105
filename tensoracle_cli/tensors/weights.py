"""A checkpoint as a lazy mapping of names to arrays."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from tensoracle_cli.arrays import Array
from tensoracle_cli.errors import InputError, suggest
from tensoracle_cli.tensors.headers import TensorFile, open_tensors
from tensoracle_cli.tensors.locate import is_index, weight_files
from tensoracle_cli.tensors.quantization_config import packing_of
from tensoracle_cli.tensors.stored import StoredTensor

_PACKED_HINT = (
    "Give the original checkpoint, from before it was quantized. "
    "`tensoracle calibrate --method fit -p int4-fp16` quantizes that."
)
_ARGUMENTS: ContextVar["Weights | None"] = ContextVar("weights_arguments", default=None)


class MissingWeightError(InputError, KeyError):
    def __init__(self, name: str, stored: Mapping[str, StoredTensor]) -> None:
        if packing := packing_of(name, stored):
            super().__init__(packing, hint=_PACKED_HINT)
        else:
            super().__init__(f"the weights have no tensor {name!r}", hint=suggest(name, stored, "tensors"))
        self.name = name


class Weights(Mapping[str, Array]):
    """Reads a tensor each time it is asked for. Of two arguments that hold one name, the later wins."""

    def __init__(self, paths: Sequence[Path], shown: Callable[[TensorFile], bool] = lambda _: True) -> None:
        self.paths = paths
        self.files: list[TensorFile] = []
        self.stored: dict[str, StoredTensor] = {}
        self.read: set[str] = set()
        for path in paths:
            shards = list(filter(shown, (open_tensors(file) for file in weight_files(path) if not is_index(file))))
            self.files += shards
            self.stored |= _merged(shards)

    def __getitem__(self, name: str) -> Array:
        if name not in self.stored:
            raise MissingWeightError(str(name), self.stored)
        self.read.add(name)
        return self.stored[name].load()

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


def _merged(shards: list[TensorFile]) -> dict[str, StoredTensor]:
    merged: dict[str, StoredTensor] = {}
    for shard in shards:
        for name, tensor in shard.tensors.items():
            if name in merged:
                raise InputError(
                    f"{merged[name].path} and {shard.path} both contain {name!r}", hint="Name the one file to use."
                )
            merged[name] = tensor
    return merged


def load_weights(path: str | os.PathLike[str]) -> Mapping[str, Array]:
    """The tensors of a safetensors file, a shard index or a folder, read on demand.

    bf16 and fp8 tensors come back as float32, exactly. Inside a recipe, the `path` that `graph` was given also
    brings the tensors of the further WEIGHTS arguments.
    """
    if path is None:
        raise InputError("this recipe reads weights, and none were given", hint="Name WEIGHTS after the recipe.")
    arguments = _ARGUMENTS.get()
    if arguments and os.path.realpath(path) == os.path.realpath(arguments.paths[0]):
        return arguments
    return Weights([Path(path)])


@contextmanager
def weights_arguments(weights: Weights) -> Iterator[None]:
    token = _ARGUMENTS.set(weights)
    try:
        yield
    finally:
        _ARGUMENTS.reset(token)
