"""`build FOLDER`: a folder's plan for this machine's GPU and library, from the folder alone."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tensoracle_cli.cache import digest
from tensoracle_cli.cache.manifest import Manifest, Outcome
from tensoracle_cli.cache.store import Entry
from tensoracle_cli.declaration import ValueRange, parse_value_range
from tensoracle_cli.engine.building import BuilderOptions, halves_for, require_buildable
from tensoracle_cli.engine.target import Target
from tensoracle_cli.files import write_own
from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.ir.tails import tail_to_json
from tensoracle_cli.network.library import tf32_override
from tensoracle_cli.own_files import staging
from tensoracle_cli.passes.attention.buildable import with_buildable_attention
from tensoracle_cli.passes.cache_layers import with_cache_layers
from tensoracle_cli.plans.cached import Built
from tensoracle_cli.plans.making import make_plan
from tensoracle_cli.process import guard
from tensoracle_cli.runtime.engines import running
from tensoracle_cli.runtime.folder import KERNELS, MANIFEST, PLAN
from tensoracle_cli.runtime.plan_files import manifest_in
from tensoracle_cli.search.side_builds import compile_side_by_side
from tensoracle_cli.ship.folder_model import folder_source, folder_variant
from tensoracle_cli.ship.folder_writing import replace_plan


def build_folder(folder: Path, sms: Sequence[int], library: str | None, *, allow_untested: bool) -> Built:
    """The plan serves just the shapes that the last one did. With no GPU and no `sms`, it is for the same GPUs too."""
    old = manifest_in(folder)
    target = Target.here(library, sms, allow_untested=allow_untested)
    if not target.sms and not old.record["outcome"]["target"]["portable"]:
        target = replace(target, asked_sms=old.targets)
    variant = folder_variant(folder, replace(folder_source(folder, checks_plan=False), library=target.library.name))
    target.require(variant.needs)
    graph = with_buildable_attention(with_cache_layers(variant.graph, old.context) if old.context else variant.graph)
    require_buildable(graph, target)
    plan = make_plan(variant, _options(old, graph), target, graph)

    outcome: Outcome = {**old.record["outcome"], "target": target.record(variant.needs)}
    outcome.pop("tail", None)
    if halves := halves_for(graph, target):
        outcome["tail"] = tail_to_json(halves.tail)
    built_with = {"library": target.library.described(), "tf32_override": tf32_override()}
    manifest = replace(
        old,
        record={"request": old.record["request"] | built_with, "outcome": outcome},
        identity={"folder": variant.definition.digest, "builder": (old.identity or {}).get("builder"), **built_with},
        plan_bytes=len(plan),
        plan_digest=digest.of_bytes(plan),
    )
    with staging(folder) as staged:
        write_own(staged / PLAN, bytes(plan))
        write_own(staged / MANIFEST, manifest.encode())
        if target.is_here:
            _stage_kernels(plan, manifest, target, staged)
        with guard.unwatched():  # The old manifest was read, and is meant to be replaced.
            replace_plan(folder, staged)
    return Built(Entry(folder, manifest), "miss")


def _options(old: Manifest, graph: Graph) -> BuilderOptions:
    outcome = old.record["outcome"]
    values = {name: parse_value_range(text) for name, text in old.record["request"].get("values", {}).items()}
    values |= {name: ValueRange(*[tuple(each)] * 3) for name, each in outcome["data_values"].items()}
    values = {name: each for name, each in values.items() if name in graph.inputs}
    return BuilderOptions(old.profile, values, outcome["optimization_level"], profiles=old.profiles)


def _stage_kernels(plan: memoryview, manifest: Manifest, target: Target, staged: Path) -> None:
    """Compile the plan's kernels. Processes share those through a cache entry, so the plan gets one for the while."""
    entry = Entry(staged / "entry", manifest)
    entry.folder.mkdir()
    write_own(entry.plan, bytes(plan))
    compile_side_by_side(entry, target)
    (staged / KERNELS).mkdir()
    with Built(replace(entry, content=plan), "miss").engine(target) as engine, running(engine.precision):
        for file in engine.compiled_kernels():
            shutil.copyfile(file, staged / KERNELS / file.name)
