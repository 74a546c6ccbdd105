"""The plans and engines of a search's trials: built side by side, kept on the GPU between uses, and timed alone."""

import json
import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path

from tensoracle_cli.cache import layout, store
from tensoracle_cli.cache.manifest import parse_manifest
from tensoracle_cli.cache.work import Item
from tensoracle_cli.engine import cuda
from tensoracle_cli.engine.building import require_buildable
from tensoracle_cli.evaluation.job_timing import Goal, Job, JobTimes, Traffic
from tensoracle_cli.evaluation.judge import Judge
from tensoracle_cli.evaluation.outputs import Outputs
from tensoracle_cli.evaluation.timing import Batch, Timer, times_in_turns, traffic_of
from tensoracle_cli.model.config import BuildConfig
from tensoracle_cli.model.memory_estimate import weight_bytes
from tensoracle_cli.plans.cached import Built
from tensoracle_cli.plans.requests import request_for
from tensoracle_cli.quantization.shares import Shares
from tensoracle_cli.runtime.engines import Engine, running
from tensoracle_cli.search.side_builds import SideBuilds
from tensoracle_cli.search.trials import HostTime

_MOST_TIMED_BATCHES = 12
_IDLE_SHARE = 0.1  # Of the GPU's free memory. The oracle and the side builds need the rest.


class TrialEngines:
    def __init__(self, judge: Judge, builds: SideBuilds, goal: Goal, job: Job | None) -> None:
        """Without a `job`, the goal is the GPU's time."""
        self.goal = goal
        self._job = job
        self._host: HostTime | None = None
        self._job_traffic: dict[str, Traffic] = {}  # By the profiles that it is for.
        self._judge = judge
        self._builds = builds
        self._target = target = judge.model.target
        values = judge.digests if judge.plain.definition.shape_inputs else None
        # What an earlier search learnt of a config, so that this one need not lower its graph.
        self._work = judge.config_work("candidates", values, str(target.gpu), target.sms)
        self._plans: dict[str, Built] = {}  # Without their bytes.
        self._sizes: dict[str, tuple[Shares, int]] = {}
        self._likenesses: dict[str, Built] = {}
        self._idle: dict[str, Engine] = {}  # The one that was used longest ago comes first.

    @cached_property
    def traffic(self) -> list[Batch]:
        """The samples that plans are timed on. A step of generation takes the same time on any."""
        judge = self._judge
        return list(map(judge.batch, traffic_of(judge.batches(), 1 if judge.graph.is_step else _MOST_TIMED_BATCHES)))

    def size_of(self, config: BuildConfig) -> tuple[Shares, int]:
        """Give a config's shares of the arithmetic, and the bytes of its weights. Raises where it cannot be built."""
        key = self._judge.key_of(config)
        if key not in self._sizes and self._work and (item := self._work.load(["size", key])):
            self._sizes[key] = Shares(*item.facts[0]), item.facts[1]
        if key not in self._sizes:
            variant = self._judge.variant(config)
            self._target.require(variant.needs)
            require_buildable(variant.graph, self._target)
            self._sizes[key] = self._judge.model.shares(variant), weight_bytes(variant.graph)
            if self._work:
                self._work.save(["size", key], Item({}, self._sizes[key]))
        return self._sizes[key]

    def start_building(self, config: BuildConfig, *, is_alone: bool) -> None:
        """`is_alone` says that no other plan is wanted until this one has been timed."""
        key = self._judge.key_of(config)
        if self._known_plan(config):
            return
        if is_alone:
            self._builds.build_here(key, partial(self._judge.plan_of, config, load=False))
        else:
            like = self._likenesses.get(key)
            self._builds.submit(key, self._judge.model, config, self.traffic, like.entry if like else None)

    def note_like(self, config: BuildConfig, other: BuildConfig) -> None:
        """Note that a config has much the same layers as another, whose compiled kernels may then serve it."""
        if built := self._plans.get(self._judge.key_of(other)):
            self._likenesses[self._judge.key_of(config)] = built

    def plan(self, config: BuildConfig) -> Built:
        """Find or build a config's plan, once. A side build's error is raised here."""
        key = self._judge.key_of(config)
        if key not in self._plans:
            found = self._builds.wait_for(key) or self._known_plan(config)
            self._plans[key] = found or self._judge.plan_of(config, load=False)
            if self._work:
                self._work.save(["plan", key], Item({}, self._plans[key].entry.manifest.to_json()))
        return self._plans[key]

    def _known_plan(self, config: BuildConfig) -> Built | None:
        """Find a plan that an earlier search or a side build has left in the cache."""
        judge = self._judge
        if self._work is None:
            return None
        if item := self._work.load(["plan", judge.key_of(config)]):
            manifest = parse_manifest(json.dumps(item.facts), Path(layout.MANIFEST))
            entry = manifest.identity and store.find(manifest.identity, self._target.accepts, load=False)[0]
            if entry and entry.manifest.plan_digest == manifest.plan_digest:
                return Built(
                    store.Entry(entry.folder, manifest), "hit", remote=judge.plans.remote_for(manifest.identity)
                )
        built = judge.plans.by_shortcut(request_for(judge.model.source, self._target, config, judge.model.samples))
        return (
            built
            if built and built.entry.manifest.record["outcome"]["network"] == judge.plain.definition.digest
            else None
        )

    def outputs(self, samples: Judge, config: BuildConfig) -> Outputs:
        return samples.measured(self.plan(config).entry.manifest.plan_digest, lambda: self._loaded(config))

    def times(self, configs: Sequence[BuildConfig], rounds: int) -> list[list[float]]:
        """Give each config's time in each round, once nothing else is using the GPU."""
        self._builds.wait_for_all()
        with ExitStack() as stack, running(configs[-1].precision):
            engines = [stack.enter_context(self._loaded(config)) for config in configs]
            traffic = list(map(self._traffic_for, engines))
            timers = [Timer(engine, each.batches) for engine, each in zip(engines, traffic, strict=True)]
            times = zip(times_in_turns(timers, rounds), traffic, strict=True)
            return [[ms * self._items / each.items for ms in own] for own, each in times]

    @cached_property
    def _items(self) -> float:
        """The number of items that a time is for."""
        if self.goal is not Goal.THROUGHPUT:
            return 1
        return statistics.fmean(len(next(iter(batch.values()))) for batch in self.traffic)

    def _traffic_for(self, engine: Engine) -> Traffic:
        if self._job is None:
            return Traffic(self.traffic, 1)
        key = str(engine.serving.padded_profiles)
        if key not in self._job_traffic:
            self._job_traffic[key] = self._job.traffic(engine.serving, self.goal)
        return self._job_traffic[key]

    def host_time(self, config: BuildConfig) -> HostTime:
        """Time the host's part of the job, once for all the trials."""
        if self._host is None and self._job:
            with self._loaded(config) as engine, running(config.precision):
                self._host = HostTime(self._job.host_ms(engine, self.goal) * self._items, self.goal is Goal.THROUGHPUT)
        return self._host or HostTime()

    def job_times(self, config: BuildConfig) -> JobTimes | None:
        if self._job is None:
            return None
        with self._loaded(config) as engine, running(config.precision):
            return self._job.times(engine)

    def kernel_files(self, config: BuildConfig) -> list[Path]:
        with self._loaded(config) as engine, running(config.precision):
            return engine.compiled_kernels()

    @contextmanager
    def _loaded(self, config: BuildConfig) -> Iterator[Engine]:
        """Have an engine on the GPU for the block. Loading one takes seconds, so it stays there while there is room."""
        key = self._judge.key_of(config)
        engine = self._idle.pop(key, None)
        if engine is None:
            self._judge.backend.release()
            built = self._judge.plans.with_bytes(self.plan(config)) or self._judge.plan_of(config)
            engine = built.engine(self._target)
            if like := self._likenesses.get(key):
                engine.loaded.start_from_kernels_of(like.entry)
        with ExitStack() as on_error:
            yield on_error.enter_context(engine)
            on_error.pop_all()
        is_too_large = engine.runner.device_bytes() > self._room  # It is not worth closing the others for.
        self._idle = {key: engine, **self._idle} if is_too_large else {**self._idle, key: engine}
        while sum(each.runner.device_bytes() for each in self._idle.values()) > self._room:
            self._idle.pop(next(iter(self._idle))).close()

    @cached_property
    def _room(self) -> float:
        return _IDLE_SHARE * cuda.free_bytes(self._target.require_gpu())

    def close(self) -> None:
        for engine in self._idle.values():
            engine.close()
