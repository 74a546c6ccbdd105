"""From picture files to a model's inputs, through an image processor."""

import io
import os
import threading
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.declaration import format_shape
from tensoracle_cli.errors import InputError, listing, summary
from tensoracle_cli.files import require_file
from tensoracle_cli.hub import processors
from tensoracle_cli.tasks.processor import Encoded, Inputs, Place, Processor, SizeBounds, by_shape
from tensoracle_cli.threads import in_threads

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".ppm", ".pgm")
MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM")  # Some others would run a program.
_loading = threading.Lock()
Size = tuple[int, ...]  # A height and a width.


def list_files(folder: Path) -> list[Path]:
    """List the files in a folder and the folders inside it, sorted, but for hidden ones."""
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [Path(parent, name).relative_to(folder) for name in names if not name.startswith(".")]
    return sorted(files)


def list_pictures(folder: Path) -> tuple[list[Path], list[Path]]:
    """List a folder's pictures, and then its other files."""
    files = list_files(folder)
    pictures = [file for file in files if file.suffix.lower() in SUFFIXES]
    return pictures, [file for file in files if file.suffix.lower() not in SUFFIXES]


class PictureProcessor(Processor):
    """A processor of pictures in any of their forms. Each item's details are its own height and width."""

    noun = "picture"
    window = 32

    def __init__(self, inputs: Inputs) -> None:
        channels = next((axes[1] for axes in inputs.values() if len(axes) == 4), None)
        self.mode = "L" if channels == SizeBounds(1, 1) else "RGB"

    def threads_for(self, item: Any) -> int:
        """Each window shares its pictures among threads of its own. A second fills the gaps in their work."""
        return 2

    @abstractmethod
    def arrays_of(self, pictures: Sequence[Array], place: str) -> dict[str, Any]:
        """Make one batch from pictures of eight bits, whose channels come last. `place` names the first."""

    def size_of(self, details: Any) -> Size:
        return tuple(details)

    def encode(self, items: Sequence[Any], place: Place) -> list[Encoded]:
        alone = in_threads(lambda at: self.batch_of([items[at]], partial(_always, place(at))), range(len(items)))
        rows = [{name: array[0] for name, array in each.arrays.items()} for each in alone]
        return alone if len(alone) == 1 else by_shape(rows, [each.details[0] for each in alone])

    def batch_of(self, items: Sequence[Any], place: Place) -> Encoded:
        to_decode = sum(not isinstance(item, np.ndarray) for item in items)
        pictures = in_threads(lambda at: pixels_of(items[at], self.mode, place(at)), range(len(items)), to_decode)
        return Encoded(self.arrays_of(pictures, place(0)), details=[picture.shape[:2] for picture in pictures])


class Pictures(PictureProcessor):
    """One of transformers' image processors."""

    def __init__(self, folder: Path, inputs: Inputs) -> None:
        super().__init__(inputs)
        self._roles = {name: "pixel_values" if len(axes) == 4 else name for name, axes in inputs.items()}
        if sorted(self._roles.values()) not in (["pixel_values"], ["pixel_mask", "pixel_values"]):
            raise InputError(
                f"pictures give the inputs pixel_values and pixel_mask, and the model takes {listing(inputs)}"
            )
        self._folder = folder

    @cached_property
    def _loaded(self) -> Any:
        return processors.load_image_processor(self._folder)

    def arrays_of(self, pictures: Sequence[Array], place: str) -> dict[str, Any]:
        with _loading:  # transformers imports its parts lazily, and not safely in threads.
            processor = self._loaded
        try:
            made = dict(processor(list(pictures), return_tensors="np", input_data_format="channels_last"))
        except ValueError as error:
            hint = "If it leaves them in different sizes, pass --batch-size 1."
            raise InputError(f"the processor refuses the batch from {place}: {summary(error)}", hint=hint) from error
        made.setdefault("pixel_mask", np.ones_like(made["pixel_values"][:, 0], np.int64))
        return {name: made[role] for name, role in self._roles.items()}


def _always(name: str, _: int) -> str:
    return name


def pixels_of(item: Any, mode: str, place: str) -> Array:
    """Give a picture as a viewer shows it, with eight bits a channel, and those last."""
    from PIL import Image, ImageOps

    if isinstance(item, Image.Image):
        with _loading:  # Pillow reads its file only now, and a call may have the same picture twice.
            upright = ImageOps.exif_transpose(item)
        return _pixels(upright, mode, place)
    if isinstance(item, np.ndarray):
        if item.dtype != np.uint8 or item.shape[2:] != (3,) or not item.size:
            found = f"{item.dtype} {format_shape(item.shape)}"
            raise InputError(f"{place} must be an RGB array of uint8, height x width x 3, and it is {found}")
        return item if mode == "RGB" else _pixels(Image.fromarray(item), mode, place)
    if isinstance(item, bytes | bytearray | memoryview):
        return _decoded(io.BytesIO(item), mode, place)
    if not isinstance(item, str | os.PathLike):
        forms = "a path, a file's bytes, a picture of Pillow's or an array"
        raise InputError(f"{place} must be {forms}, not a {type(item).__name__}")
    path = Path(item)
    try:
        require_file(path)
        return _decoded(path, mode, str(path))
    except InputError as error:
        if not path.as_posix().endswith(Path(place).as_posix()):
            error.message = f"{place}: {error.message}"
        raise


def _pixels(picture: Any, mode: str, name: str) -> Array:
    return np.atleast_3d(_eight_bits(picture, name).convert(mode))


def _decoded(file: Path | io.BytesIO, mode: str, name: str) -> Array:
    from PIL import Image, ImageOps

    too_large = InputError(f"{name} has over {MAX_PIXELS:,} pixels, which is the limit")
    try:
        with Image.open(file, formats=_FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise too_large
            return _pixels(ImageOps.exif_transpose(picture), mode, name)
    except InputError:
        raise
    except Image.DecompressionBombError:  # Pillow's own limit is higher.
        raise too_large from None
    except (OSError, ValueError, SyntaxError) as error:
        reason = "it is no picture" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"cannot read {name}: {reason}") from error


def _eight_bits(picture: Any, name: object) -> Any:
    """Pillow would clip deeper greys to white."""
    from PIL import Image

    if picture.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.mode in ("I", "F"):
        raise InputError(f"{name} has 32 bits a pixel, of no known range", hint="Save it with 8 or 16.")
    return picture
