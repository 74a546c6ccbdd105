"""Building a search's plans side by side in other processes, and compiling kernels there."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensoracle_cli import support
from tensoracle_cli.cache import store
from tensoracle_cli.cache.store import Entry
from tensoracle_cli.declaration import are_fixed
from tensoracle_cli.engine import cuda
from tensoracle_cli.engine.target import Target
from tensoracle_cli.errors import BuildError, ExecutionError
from tensoracle_cli.evaluation.timing import Batch
from tensoracle_cli.model import memory_estimate
from tensoracle_cli.model.config import BuildConfig
from tensoracle_cli.model.config_file import Setup, entries_of, with_entries
from tensoracle_cli.model.model import LoadedModel
from tensoracle_cli.plans.cached import Built, PlanCache
from tensoracle_cli.plans.requests import request_for
from tensoracle_cli.process import jobs, progress
from tensoracle_cli.process.listener import Listener
from tensoracle_cli.samples.samples import Batch as SampleBatch
from tensoracle_cli.samples.samples import Samples
from tensoracle_cli.sources.source import Source
from tensoracle_cli.tensors.spool import Spool

_PROCESS_BYTES = 2 << 30  # Beside its weights, on the host and on the GPU alike.
_POLL_SECONDS = 0.1


def most_builders(target: Target, weight_bytes: int) -> int:
    """Count how many builds the cores and half of the memory allow at once. The command itself needs the other half.

    TensorRT 11 times its tactics as it builds, and other work on the GPU would spoil those times and ours.
    The command then builds each plan itself, one at a time.
    """
    if target.gpu is None or target.library.name == support.ENTERPRISE:
        return 0
    by_host = memory_estimate.memory_bytes() // 2 // (memory_estimate.COPIES_IN_A_BUILD * weight_bytes + _PROCESS_BYTES)
    by_gpu = cuda.free_bytes(target.gpu) // 2 // (weight_bytes + _PROCESS_BYTES)
    return min(os.cpu_count() or 1, by_host, by_gpu)


class _Build:
    """A plan's build, and after it a job for each of its fixed profiles, which takes seconds to compile."""

    def __init__(
        self, schedule: Callable[..., Future[Any]], precision: str, built: Future[Any], like: Entry | None
    ) -> None:
        self.precision = precision
        self._schedule = schedule
        self._like = like
        self.built = built
        self.plan: Built | None = None  # Where the command has built it.
        self._compiling: list[Future[None]] = []
        self._is_scheduled = threading.Event()
        self.built.add_done_callback(self._compile)

    def _compile(self, _: object) -> None:
        try:
            entry, profiles = self.built.result()
            self._compiling = [self._schedule(_compile, entry, each, self._like) for each in profiles]
        except Exception:  # Whoever waits for the plan meets a build's error. A pool that has stopped takes no job.
            pass
        finally:
            self._is_scheduled.set()

    @property
    def is_done(self) -> bool:
        return self._is_scheduled.is_set() and all(job.done() for job in self._compiling)

    @property
    def jobs(self) -> list[Future[Any]]:
        return [self.built, *self._compiling]


class SideBuilds:
    def __init__(self, schedule: Callable[..., Future[Any]] | None, listener: Listener) -> None:
        """With no way to schedule a job it does nothing, and whoever wants a plan builds it."""
        self._schedule = schedule
        self._listener = listener
        self._builds: dict[str, _Build] = {}

    def submit(
        self, key: str, model: LoadedModel, config: BuildConfig, batches: Sequence[Batch], like: Entry | None
    ) -> None:
        """Have a plan built and run on these batches. `like` has a plan whose kernels it may start from."""
        if self._schedule and key not in self._builds:
            source = model.source
            pinned = replace(source, revision=source.checkpoint.revision if source.checkpoint else None)
            entries = entries_of(Setup(pinned, config))
            built = self._schedule(_build, source.path, source.weights, entries, config.widen, batches, like)
            self._builds[key] = _Build(self._schedule, str(config.precision), built, like)

    def build_here(self, key: str, build: Callable[[], Built]) -> None:
        """Build a plan in the command while the side processes start, and have them compile it.

        For a plan that is built alone this is the sooner way, as the command has read the model already.
        """
        if not self._schedule:
            return
        self._schedule(jobs.be_silent)  # Any job starts them.
        plan = build()
        entry = replace(plan.entry, content=None)  # The jobs read the plan from the cache.
        built: Future[Any] = Future()
        built.set_result((entry, _fixed_profiles(entry)))
        self._builds[key] = _Build(self._schedule, entry.manifest.precision, built, None)
        self._builds[key].plan = replace(plan, entry=entry)

    def wait_for(self, key: str) -> Built | None:
        """Wait for one plan, and raise the error that its build met. Gives the plan, if the command built it."""
        if key not in self._builds:
            return None
        build = self._builds[key]
        jobs.before_waiting()
        _wait_for([build])
        try:
            for job in build.jobs:
                jobs.result_of(job, f"building the {build.precision} plan", who="TensorRT")
            self._listener.debug(f"the side build of {build.precision} has ended")
        except (BuildError, ExecutionError) as error:
            # The builds beside it may have taken the memory. And only the command can look for a way round a fault.
            self._listener.debug(f"the side build of {build.precision} failed: {error.message}")
        return build.plan

    def wait_for_all(self) -> None:
        _wait_for(list(self._builds.values()))


@contextmanager
def side_builds(builders: int, listener: Listener) -> Iterator[SideBuilds]:
    with jobs.pool(builders, imports=__name__) if builders else nullcontext() as schedule:
        yield SideBuilds(schedule, listener)


def compile_side_by_side(entry: Entry, target: Target) -> None:
    """Compile a plan's fixed profiles in other processes. Whoever loads the plan compiles any that have failed."""
    profiles = _fixed_profiles(entry)
    builders = min(len(profiles), most_builders(target, entry.manifest.plan_bytes))
    if builders > 1:
        with jobs.pool(builders) as schedule:
            compiling = [schedule(_compile, entry, profile, None) for profile in profiles]
            for job in progress.counted("compiling kernels", compiling, len(compiling)):
                wait([job])


def _fixed_profiles(entry: Entry) -> range:
    """All of a plan's profiles, or none if any has a range."""
    profiles = entry.manifest.profiles
    return range(len(profiles) if are_fixed(*profiles) else 0)


def _wait_for(builds: Sequence[_Build]) -> None:
    report = progress.watchers().count
    try:
        while (done := sum(each.is_done for each in builds)) < len(builds):
            report("building side by side", done, len(builds))
            time.sleep(_POLL_SECONDS)
    finally:
        report("building side by side", len(builds), len(builds))


def _build(
    path: Path,
    weights: tuple[Path, ...],
    entries: dict[str, Any],
    widen: bool,
    batches: Sequence[Batch],
    like: Entry | None,
) -> tuple[Entry, Sequence[int]]:
    """Build a plan in a side process. Gives its entry, and the profiles that other processes are to compile."""
    jobs.be_silent()
    os.environ["HF_HUB_OFFLINE"] = "1"  # A checkpoint has been downloaded.
    source, config = with_entries(Setup(Source(path, weights), BuildConfig(widen=widen)), entries)
    target = source.target()
    spool = Spool()
    data = Samples([SampleBatch.of_arrays(path, batch, spool) for batch in batches])
    request = replace(request_for(source, target, config, data), variant_at=None)
    built = PlanCache(Listener()).obtain(request, load=True)
    entry = replace(built.entry, content=None)
    if config.profiles and not source.plugins and (fixed := _fixed_profiles(entry)):
        return entry, fixed
    with built.engine(target) as engine:
        if like:
            engine.loaded.start_from_kernels_of(like)
        for batch in batches:
            engine.run(batch)
    return entry, ()


def _compile(entry: Entry, profile: int, like: Entry | None) -> None:
    """Compile one profile's kernels in a side process. They are stored beside the plan."""
    jobs.be_silent()
    built = Built(store.checked(entry.folder, entry.manifest, load=True), "hit")
    with built.engine(Target.here(entry.manifest.library.name, allow_untested=True)) as engine:
        if like:
            engine.loaded.start_from_kernels_of(like)
        engine.warm_up([profile])
