"""Plugin libraries, which only TensorRT 11 takes."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

from tensoracle_cli.errors import InputError


@cache
def load_plugin(trt: Any, path: Path) -> object:
    """A library either offers its plugins through getCreators, or registers them itself as it is loaded."""
    try:
        loaded = ctypes.CDLL(str(path))
    except OSError as error:
        raise InputError(f"the plugin library does not load: {error}") from None
    if hasattr(loaded, "getCreators") and not trt.get_plugin_registry().load_library(str(path)):
        raise InputError(f"TensorRT refuses the plugin library {path}", hint="Build it against this TensorRT.")
    return loaded
