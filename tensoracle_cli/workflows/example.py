"""`example`: a small project that runs as it is."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tensoracle_cli.errors import InputError, listing
from tensoracle_cli.files import shipped_recipes, write_whole
from tensoracle_cli.process import guard, progress
from tensoracle_cli.sources import examples
from tensoracle_cli.sources.examples import Fixture
from tensoracle_cli.tensors.write import write_tensors

FIXTURES: dict[str, Callable[[], Fixture]] = {
    "linear": examples.linear,
    "bert": examples.bert,
    "resnet": examples.resnet,
    "llama": examples.llama,
}


@dataclass(frozen=True)
class Written:
    name: str
    folder: Path
    files: list[str]


def example(name: str, folder: Path, *, force: bool = False) -> Written:
    if name not in FIXTURES:
        raise InputError(f"there is no example {name!r}", hint=f"The examples are: {listing(FIXTURES)}.")
    fixture = FIXTURES[name]()
    contents = {"recipe.py": (shipped_recipes() / f"{name}.py").read_bytes()}
    tensor_files = {"weights.safetensors": fixture.weights, "inputs.npz": fixture.inputs}
    tensor_files |= {f"batches/{index:02}.npz": batch for index, batch in enumerate(fixture.batches)}
    with tempfile.TemporaryDirectory() as scratch, progress.scratch(Path(scratch)):
        for file, arrays in tensor_files.items():
            written = Path(scratch, Path(file).name)
            write_tensors(written, arrays)
            contents[file] = written.read_bytes()
    contents |= {file: text.encode() for file, text in fixture.texts.items()}
    for file, content in contents.items():
        path = folder / file
        with guard.unwatched():
            is_same = not force and path.is_file() and path.read_bytes() == content
        if not force and path.exists() and not is_same:
            raise InputError(
                f"{path} exists and differs from the example's", hint="Choose another folder, or pass --force."
            )
    for parent in sorted({(folder / file).parent for file in contents}):
        try:
            parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make the folder {parent}: {error.strerror}") from None
    for file, content in contents.items():
        write_whole(folder / file, content)
    return Written(name, folder, list(contents))
