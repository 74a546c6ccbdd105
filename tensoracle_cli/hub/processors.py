"""A checkpoint's tokenizer or image processor. Loading one imports transformers, and runs no code of its own."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tensoracle_cli.errors import InputError, summary
from tensoracle_cli.hub.file_names import VOCABULARIES
from tensoracle_cli.hub.settings import read_settings

_LOCAL = {"trust_remote_code": False, "local_files_only": True}
_HINT = "Name a checkpoint that has one with --processor NAME, or a folder."


def do_without_torch() -> None:
    """For a child process that only prepares data. transformers would import PyTorch, and warn if it cannot."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"


@contextmanager
def _not_missing_torch() -> Iterator[None]:
    """Drop transformers' warning that PyTorch is not installed, since a processor does not need it."""

    def is_other(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("PyTorch was not found")

    logger = logging.getLogger("transformers")
    logger.addFilter(is_other)
    try:
        yield
    finally:
        logger.removeFilter(is_other)


def has_tokenizer(folder: Path) -> bool:
    """With no vocabulary, transformers would make a tokenizer to which every word is unknown."""
    has_vocabulary = any(next(folder.glob(name), None) for name in VOCABULARIES)
    reads_bytes = read_settings(folder / "tokenizer_config.json").get("tokenizer_class") == "ByT5Tokenizer"
    return has_vocabulary or reads_bytes


@_not_missing_torch()
def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    if not has_tokenizer(folder):
        raise InputError(f"{folder} has no tokenizer", hint=_HINT)
    try:
        return AutoTokenizer.from_pretrained(folder, **_LOCAL)
    except Exception as error:
        raise InputError(f"cannot load the tokenizer in {folder}: {summary(error)}") from error


def has_image_processor(folder: Path) -> bool:
    has_own_file = (folder / "preprocessor_config.json").exists()
    return has_own_file or "image_processor" in read_settings(folder / "processor_config.json")


def stretches(folder: Path) -> bool:
    """Whether an image processor gives every picture one size, and crops nothing."""
    found = read_settings(folder / "preprocessor_config.json")
    size = found.get("size")
    has_one_size = isinstance(size, dict) and bool(size.get("height")) and found.get("do_resize", True)
    return bool(has_one_size) and not found.get("do_center_crop", "crop_size" in found)


@_not_missing_torch()
def load_image_processor(folder: Path) -> Any:
    """Always the one that is built on Pillow, so that the pixels do not depend on whether torchvision is there."""
    from transformers import AutoImageProcessor

    if not has_image_processor(folder):
        raise InputError(f"{folder} has no image processor", hint=_HINT)
    try:
        return AutoImageProcessor.from_pretrained(folder, backend="pil", **_LOCAL)
    except Exception as error:
        raise InputError(f"cannot load the image processor in {folder}: {summary(error)}") from error
