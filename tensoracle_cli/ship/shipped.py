"""A folder of `optimize`'s, or a plan, as the command line names it, and the data for it."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tensoracle_cli.engine.device import Device, choose_device
from tensoracle_cli.engine.target import Target
from tensoracle_cli.errors import InputError
from tensoracle_cli.files import require_file
from tensoracle_cli.process.listener import Listener
from tensoracle_cli.runtime import plan_files
from tensoracle_cli.runtime.prediction import Placed
from tensoracle_cli.runtime.program import Program
from tensoracle_cli.samples.opening import find_processor, open_arrays, raw_path
from tensoracle_cli.samples.options import SampleOptions
from tensoracle_cli.samples.samples import Samples
from tensoracle_cli.ship.opening import open_program
from tensoracle_cli.tasks.processor import Processor, bounds_within
from tensoracle_cli.tasks.user_processor import UserProcessor

_ROWS_LOOKED_AT = 1000  # To tell whether a table has texts, or the names of files.


class Shipped(NamedTuple):
    """A folder or a plan that the command line names as its MODEL, with the options that such a one takes."""

    path: Path
    precision: str | None = None  # The one that the user expects.
    library: str | None = None
    plugins: tuple[Path, ...] = ()

    def open(self, asked: str, rounding: str = "fused") -> tuple[Device, Program]:
        """Open it on the device that --device asks for. A bare plan has no oracle to fall back to."""
        device = None
        if self.path.is_dir():
            own = plan_files.library_for(plan_files.manifest_in(self.path), asked)
            device = choose_device(asked, Target.here(self.library or own, plugins=self.plugins), [])
        kind = device.kind if device else "cpu" if asked == "cpu" else "gpu"
        if self.precision:
            manifest = plan_files.read_plan(self.path).manifest
            if self.precision != (built_at := manifest.precision if manifest else "of unknown precision"):
                raise InputError(f"--precision {self.precision} was given, but the plan is {built_at}")
        program = open_program(self.path, kind, rounding, self.library, self.plugins)
        return device or choose_device("gpu", Target.here(self.library), []), program


def open_samples_for(path: Path, options: SampleOptions, listener: Listener) -> Samples:
    """Open the data for a folder or a plan. Texts and pictures go through its own processor."""
    raw = raw_path(options, listener, path if path.is_dir() else path.parent)
    if raw is None:
        return open_arrays(options, listener)
    from tensoracle_cli.samples.raw.batches import RawRequest, open_raw

    processor = find_processor(options, [path])
    manifest = plan_files.manifest_in(path) if path.is_dir() else plan_files.read_plan(path).manifest
    if manifest is None:
        raise InputError(f"{path} has no manifest beside it that describes its inputs, so it takes only arrays")
    inputs = bounds_within(manifest.profile)
    return open_raw(
        RawRequest(raw, options, processor, processor, inputs, manifest.io, None, bool(manifest.context)), listener
    ).samples


def open_items(options: SampleOptions, processor: Processor, listener: Listener) -> Iterator[Placed]:
    """Read the texts or pictures of --samples one at a time, however many there are."""
    from tensoracle_cli.samples.raw.batches import is_raw, item_of, item_rows, require_readable, require_suited

    path = options.path
    assert path
    if not path.is_dir():
        require_file(path)
    is_users = isinstance(processor, UserProcessor)
    if not is_raw(path, takes_any_file=is_users):
        raise InputError(f"{path} has no texts or pictures", hint="`run FOLDER` takes files of arrays.")
    require_readable(path, options, listener, _ROWS_LOOKED_AT, is_users=is_users)
    require_suited(path, options, processor, _ROWS_LOOKED_AT)
    return (Placed(item_of(row, path, processor), row.place) for row in item_rows(path, options, processor))
