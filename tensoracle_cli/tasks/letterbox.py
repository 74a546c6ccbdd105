"""Pictures for a YOLO file: scaled to fit, and centred on grey. Its metadata gives the size and the names."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensoracle_cli.arrays import Array, Stack
from tensoracle_cli.errors import InputError
from tensoracle_cli.hub.file_names import YOLO
from tensoracle_cli.hub.settings import read_settings
from tensoracle_cli.tasks.pictures import PictureProcessor, Size, pixels_of
from tensoracle_cli.tasks.processor import Encoded, Inputs, Place
from tensoracle_cli.threads import in_threads

GREY = 114
_FORMAT = 1


class YoloSettings(NamedTuple):
    task: str  # By Ultralytics' name, such as "detect" or "pose".
    size: Sequence[int]  # The height and the width that the network takes.
    names: Sequence[str]
    has_final_boxes: bool  # It needs no NMS.
    is_detr: bool  # It stretches a picture, and gives boxes as shares of it.

    def write(self, folder: Path) -> None:
        (folder / YOLO).write_text(json.dumps({"format": _FORMAT, **self._asdict()}, indent=2) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "YoloSettings":
        found = read_settings(folder / YOLO)
        if found.pop("format", None) != _FORMAT or found.keys() != set(cls._fields):
            raise InputError(f"{folder / YOLO} does not have format {_FORMAT}", hint="Upgrade tensoracle.")
        return cls(**found)


class Fit(NamedTuple):
    """Where a picture lies on a canvas, once it has been scaled."""

    top: int
    left: int
    height: int
    width: int

    @classmethod
    def of(cls, picture: Size, canvas: Sequence[int], *, stretches: bool) -> "Fit":
        scale = min(canvas[0] / picture[0], canvas[1] / picture[1])
        height, width = canvas if stretches else (max(round(side * scale), 1) for side in picture)
        return cls((canvas[0] - height) // 2, (canvas[1] - width) // 2, height, width)

    def painted(self, pixels: Array, canvas: Sequence[int]) -> Array:
        """Put a picture on the canvas. OpenCV does not smooth as it shrinks, and YOLO is trained on just that."""
        import cv2

        if pixels.shape[:2] != (self.height, self.width):
            pixels = np.atleast_3d(cv2.resize(pixels, (self.width, self.height), interpolation=cv2.INTER_LINEAR))
        if pixels.shape[:2] == tuple(canvas):
            return pixels
        whole = np.full((*canvas, pixels.shape[2]), GREY, np.uint8)
        whole[self.top : self.top + self.height, self.left : self.left + self.width] = pixels
        return whole

    def undone(self, boxes: Array, picture: Size) -> Array:
        """Take corners on the canvas to the picture's own pixels."""
        height, width = picture
        origin = np.array([self.left, self.top] * 2, np.float32)
        scale = np.array([width / self.width, height / self.height] * 2, np.float32)
        return ((boxes - origin) * scale).clip(0, np.array([width, height] * 2, np.float32))


class Letterbox(PictureProcessor):
    def __init__(self, folder: Path, inputs: Inputs) -> None:
        super().__init__(inputs)
        self.settings = YoloSettings.read(folder)
        (self._input,) = inputs

    def fit(self, picture: Size) -> Fit:
        return Fit.of(picture, self.settings.size, stretches=self.settings.is_detr)

    def arrays_of(self, pictures: Sequence[Array], place: str) -> dict[str, Any]:
        return {self._input: np.stack(list(map(self._row_of, pictures)))}

    def encode(self, items: Sequence[Any], place: Place) -> list[Encoded]:
        def prepared(at: int) -> tuple[Array, Size]:
            pixels = pixels_of(items[at], self.mode, place(at))
            return self._row_of(pixels), pixels.shape[:2]

        rows, sizes = zip(*in_threads(prepared, range(len(items))), strict=True)
        arrays: dict[str, Any] = {self._input: Stack(list(rows))}
        return [Encoded(arrays, details=sizes)]

    def _row_of(self, pixels: Array) -> Array:
        painted = self.fit(pixels.shape[:2]).painted(pixels, self.settings.size)
        return np.divide(painted.transpose(2, 0, 1), np.float32(255), order="C")
