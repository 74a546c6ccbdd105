"""The oracle's work, kept for the next command: reference outputs, statistics and fits. It is always safe to lose.

A piece of work is a folder, whose key is a digest of all that shapes it. It has a file for each item, such as one
sample's outputs, so a command that is stopped leaves what it has finished. An item is a sealed line of JSON that
describes its arrays, and then their bytes. Only the code that wrote one ever reads it, as the key has its digest.
"""

import json
import math
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tensoracle_cli.arrays import Array, numpy_dtype, raw_bytes
from tensoracle_cli.cache import digest, layout
from tensoracle_cli.errors import TensoracleError
from tensoracle_cli.files import write_own

_LARGEST_ITEM = 1 << 30  # Bytes.
_LEFT_FREE = 2 << 30  # Bytes of the disk, which plans and results need more.


class Item(NamedTuple):
    arrays: Mapping[str, Array]
    facts: Any = None  # As JSON holds them.


class Work:
    def __init__(self, kind: str, model: str, identity: object) -> None:
        """`identity` has all that shapes the items, apart from their own keys and our code."""
        self._label = {"kind": kind, "name": model}
        self._key = digest.of_json([kind, identity, digest.of_own_code()])

    def load(self, key: object) -> Item | None:
        """The item, unless it is missing or damaged."""
        name = self._name(key)
        try:
            folder = layout.work() / self._key
            content = digest.unsealed((folder / name).read_bytes())
        except (OSError, TensoracleError):
            return None
        if content is None:
            return None
        offset = content.index(b"\n") + 1
        header = json.loads(content[:offset])
        if header["name"] != name:
            return None
        arrays = {}
        for array_name, dtype, shape in header["arrays"]:
            values = np.frombuffer(content, numpy_dtype(dtype), math.prod(shape), offset)
            arrays[array_name] = values.reshape(shape).copy()
            offset += values.nbytes
        with suppress(OSError):
            os.utime(folder)  # The folder's mtime is its last use.
        return Item(arrays, header["facts"])

    def save(self, key: object, item: Item) -> None:
        """Keep an item, if the cache can be written and has room."""
        name = self._name(key)
        size = sum(array.nbytes for array in item.arrays.values())
        if size > _LARGEST_ITEM:
            return
        described = [[array_name, array.dtype.name, array.shape] for array_name, array in item.arrays.items()]
        header = json.dumps({"name": name, "facts": item.facts, "arrays": described}).encode()
        with suppress(OSError, TensoracleError):
            folder = layout.work() / self._key
            layout.work().mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(layout.work()).free - size < _LEFT_FREE:
                return
            folder.mkdir(exist_ok=True)
            if not (folder / layout.WORK_LABEL).exists():
                write_own(folder / layout.WORK_LABEL, json.dumps(self._label).encode())
            write_own(folder / name, digest.sealed(b"".join([header, b"\n", *map(raw_bytes, item.arrays.values())])))

    def _name(self, key: object) -> str:
        return f"{digest.of_json([self._key, key])}.item"
