"""Writing arrays, in the format that the file's name asks for."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from tensoracle_cli.arrays import Array
from tensoracle_cli.errors import InputError, listing
from tensoracle_cli.files import whole_file, write_whole


def require_format(path: Path, names: Collection[str] = ()) -> None:
    if path.suffix.lower() not in (".npy", ".npz", ".safetensors"):
        raise InputError(f"cannot tell a format from the name {path}", hint="End it in .npy, .npz or .safetensors.")
    if path.suffix.lower() == ".npy" and len(names) > 1:
        raise InputError(
            f"{path} takes one array, but there are {len(names)} outputs: {listing(names)}",
            hint=f"Write them all with -o {path.with_suffix('.npz')}.",
        )


def write_tensors(path: Path, arrays: Mapping[str, Array]) -> None:
    require_format(path, arrays)
    if path.suffix.lower() == ".safetensors":
        write_safetensors(path, arrays)
        return
    with whole_file(path) as file:
        if path.suffix.lower() == ".npy":
            _write_npy(file, *arrays.values())
            return
        import zipfile

        # Not np.savez, whose keyword arguments cannot carry an array called "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                    _write_npy(entry, array)


def _write_npy(file: IO[bytes], array: Array) -> None:
    """Write an npy file. On a full disk, np.save can lose the end of the data and raise nothing."""
    array = np.asarray(array, order="C")
    npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(array))
    file.write(array.reshape(-1).view(np.uint8).data)


def write_safetensors(path: Path, arrays: Mapping[str, Array], metadata: dict[str, str] | None = None) -> None:
    from safetensors.numpy import save

    write_whole(path, save({name: np.asarray(array, order="C") for name, array in arrays.items()}, metadata))
