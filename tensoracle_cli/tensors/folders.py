"""A folder of samples: a file for each, or one of ONNX's test_data_set_N folders."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from tensoracle_cli.errors import InputError, listing
from tensoracle_cli.tensors.peers import data_set_files

SUFFIXES = (".npy", ".npz", ".safetensors", ".pb", ".json")
_WHAT_IT_TAKES = f"Each batch is one file: {listing(SUFFIXES)}. For texts, name the file itself."
_PEERS_JSON = (b'"polygraphy_class"', b'"dimensions"', b'"array"', b'"lst"')


class SampleFiles(NamedTuple):
    samples: list[Path]
    unused: str | None  # A warning that names whatever else is there.


def is_data_set(path: Path) -> bool:
    return path.is_dir() and bool(data_set_files(path, "input") or data_set_files(path, "output"))


def _is_sample(path: Path) -> bool:
    if path.is_dir() or path.suffix.lower() not in SUFFIXES:
        return is_data_set(path)
    if path.suffix.lower() != ".json":
        return True
    with path.open("rb") as file:  # Labels and settings are kept in JSON too.
        return any(map(file.read(4096).__contains__, _PEERS_JSON))


def has_samples(folder: Path) -> bool:
    return is_data_set(folder) or any(_is_sample(path) for path in folder.iterdir() if not path.name.startswith("."))


def list_samples(folder: Path) -> SampleFiles:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder" if folder.exists() else f"{folder} does not exist")
    if is_data_set(folder):
        return SampleFiles([folder], None)
    found = {path: _is_sample(path) for path in sorted(folder.iterdir()) if not path.name.startswith(".")}
    others = [path.name + "/" * path.is_dir() for path, is_sample in found.items() if not is_sample]
    if not any(found.values()):
        rest = f", only {listing(others, 3)}" if others else ""
        raise InputError(f"{folder} contains no batch{rest}", hint=_WHAT_IT_TAKES)
    unused = f"these in {folder} are no tensor files, and were not used: {listing(others)}" if others else None
    return SampleFiles([path for path, is_sample in found.items() if is_sample], unused)


def stem_of(sample: Path) -> str:
    return sample.name if sample.is_dir() else sample.stem


def partners(samples: list[Path], others: list[Path]) -> dict[Path, Path | None]:
    """Each sample's file among the others: of the same name, or else the only one that differs just in its ending."""
    names = {other.name: other for other in others}
    stems = defaultdict(list)
    for other in others:
        stems[stem_of(other)].append(other)
    alike = {stem: paths[0] for stem, paths in stems.items() if len(paths) == 1}
    return {sample: names.get(sample.name) or alike.get(stem_of(sample)) for sample in samples}
