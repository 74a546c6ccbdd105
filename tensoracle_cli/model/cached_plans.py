"""Getting a plan from the cache, or building and storing it. The hit path imports neither NumPy nor TensorRT."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from tensoracle_cli import support
from tensoracle_cli.cache import changes, digest, reads, store
from tensoracle_cli.cache.manifest import Json, Manifest, prefix_of
from tensoracle_cli.engine.target import Target
from tensoracle_cli.errors import BuildError, InputError
from tensoracle_cli.events import Listener
from tensoracle_cli.files import unreadable
from tensoracle_cli.ir.precision import FP32, AnyPrecision, Float
from tensoracle_cli.model.source import Source
from tensoracle_cli.network.library import tf32_override
from tensoracle_cli.tensors.locate import weight_files

if TYPE_CHECKING:
    from tensoracle_cli.model.model import Model, Variant
    from tensoracle_cli.model.samples import Data

# Raise this with any change that gives another network or plan for the same request: in the layer helpers, the
# precision pass, the edges of ONNX models or the builder's configuration.
SHAPING_VERSION = 3


@dataclass(frozen=True)
class Built:
    entry: store.Entry
    cache: str  # "hit" or "miss"
    changes: Sequence[str] = ()  # On a miss, what differs from the nearest entry.


@dataclass(frozen=True)
class PlanRequest:
    """Everything that decides which plan is wanted."""

    name: str
    target: Target
    describe: Callable[[], Json]  # Reads the files afresh each time.
    files: Json
    anchors: reads.Anchors
    variant: Callable[[], "Variant"]
    data: "Data | None" = None
    network: str | None = None  # The digest of the network, where the source has been read.

    def record(self) -> Json:
        library = {"name": self.target.library.name, "version": self.target.library.version}
        return self.describe() | {"library": library, "tf32_override": tf32_override(), "shaping": SHAPING_VERSION}

    def differences(self, manifest: Manifest) -> list[str]:
        """The second stage: how an entry's outcome fails to hold now."""
        outcome = manifest.record["outcome"]
        found = [f"{reads.display_name(read)} changed" for read in outcome["reads"] if self.anchors.changed(read)]
        if outcome["file_names"] not in (None, self.files):
            found.append("the names of the files changed")
        if not self.target.accepts(outcome["target"]):
            now = f"sm{self.target.sm}" if self.target.sm else "every SM"
            found.append(f"the target changed from {support.sm_names(manifest.targets)} to {now}")
        if not self._data_matches(outcome, list(manifest.io.inputs)):
            found.append("the shape of the data changed")
        if not found and self.network not in (None, outcome.get("network")):
            found.append("the recipe gave another network")
        return list(dict.fromkeys(found))

    def _data_matches(self, outcome: Json, inputs: list[str]) -> bool:
        shapes, values, data = outcome["data_shapes"], outcome["data_values"], self.data
        if not data:
            return not (shapes or values)
        try:
            same_shapes = all(str(data.span(name, inputs)) == shape for name, shape in shapes.items())
            return same_shapes and all(data.first_values(name, inputs) == value for name, value in values.items())
        except InputError:
            return False


def digests(paths: Sequence[Path]) -> list[str]:
    try:
        return [digest.of_file(path) for path in paths]
    except OSError as error:
        raise unreadable(Path(error.filename), error) from None


def request_for(
    source: Source, target: Target, precision: AnyPrecision | None, data: "Data | None" = None
) -> PlanRequest:
    """The source is read only where the cache has no plan for it."""
    target.require([precision or FP32])
    source.files()
    is_narrow = precision not in (None, FP32)
    weights, policy = source.weight_files(), source.policy if is_narrow else None

    def describe() -> Json:
        arguments = [weight_files(path) for path in source.weights]
        return {
            "source": digests([source.recipe])[0],
            "weights": digests([file for files in arguments for file in files]),
            "weights_per_argument": [len(files) for files in arguments],
            "precision": str(precision or FP32),
            "policy": policy and digests([policy])[0],
            "keep": list(map(str, source.keep)) if is_narrow else [],
            "accumulate": str(source.sums if is_narrow else Float.FP32),
            "set": dict(sorted(source.settings.items())),
            "shapes": {name: str(shape) for name, shape in sorted(source.shapes.items())},
        }

    def variant() -> "Variant":
        from tensoracle_cli.model.model import Model
        from tensoracle_cli.model.samples import Data

        return Model(source, target, data or Data()).at(precision)

    files = {"source": source.recipe.name, "weights": [path.name for path in weights], "policy": policy and policy.name}
    anchors = reads.Anchors(source.recipe, source.weights)
    return PlanRequest(source.recipe.name, target, describe, files, anchors, variant, data)


def request_for_variant(model: "Model", variant: "Variant") -> PlanRequest:
    """For a command that has read the source already. Only a plan of that very network will do."""
    from tensoracle_cli.model.definition import TypedBy

    precision = None if variant.definition.typed_by is TypedBy.AUTHOR else variant.precision
    request = request_for(model.source, model.target, precision, model.data)
    if digests(model.files) != model.file_digests:
        raise _changed_underway()
    return replace(request, variant=lambda: variant, network=variant.definition.digest)


def _changed_underway() -> BuildError:
    return BuildError("a file changed while the recipe was reading it, so nothing was built", hint="Run it again.")


def obtain(request: PlanRequest, listener: Listener, *, force: bool = False, load: bool = False) -> Built:
    """With `load`, the entry comes with its plan's checked bytes."""
    record = request.record()
    entry = None if force else store.find(record, lambda found: not request.differences(found), load=load)[0]
    built = Built(entry, "hit") if entry else _under_lock(request, record, listener, force, load)
    manifest = built.entry.manifest
    for warning in filter(None, (*manifest.warnings, support.caveat(manifest.targets, manifest.library))):
        listener.warn(warning)
    if manifest.tf32_override not in (None, "0"):
        listener.warn(f"NVIDIA_TF32_OVERRIDE={manifest.tf32_override} is set, so fp32 products may use TF32")
    return built


def _under_lock(request: PlanRequest, record: Json, listener: Listener, force: bool, load: bool) -> Built:
    with store.locked(
        prefix_of(record), lambda: listener.note("waiting for another process that is building this plan")
    ):
        entry, damaged = store.find(record, lambda found: not request.differences(found), load=load)
        for folder, reason in damaged.items():
            listener.warn(f"the cache entry {folder.name} is damaged ({reason}); building it again")
            store.remove(folder)
        if entry and not force:
            return Built(entry, "hit")
        if entry or damaged:
            changed = ["--force was given" if entry else "the entry was damaged"]
        else:
            changed = changes.since_nearest(record, request.files, request.name, request.differences)
        variant = request.variant()
        if changed:
            listener.note(f"cache miss: {'; '.join(changed)}")
        # A plan of another network would otherwise go on being found by the commands that do not run the recipe.
        unread = replace(request, network=None)
        old = entry or store.find(record, lambda found: not unread.differences(found), load=False)[0]
        built = store.publish(*_build(request, record, variant, listener))
        if old and old.folder != built.folder and (old is not entry or old.manifest.targets == built.manifest.targets):
            store.remove(old.folder)
        return Built(built, "miss", changed)


def _build(request: PlanRequest, record: Json, variant: "Variant", listener: Listener) -> tuple[Manifest, memoryview]:
    from tensoracle_cli.declaration import EngineBuild
    from tensoracle_cli.engine.building import build_plan, require_buildable
    from tensoracle_cli.model.samples import Data
    from tensoracle_cli.model.shapes import shape_input_values

    graph, definition = variant.graph, variant.definition
    profile = definition.shapes.profile
    request.target.require(variant.needs)
    require_buildable(graph, request.target)
    readback = definition.network_for(graph)
    read_files = (read for read in definition.reads if read["kind"] == "file")
    if request.record() != record or any(map(request.anchors.changed, read_files)):
        raise _changed_underway()
    values = shape_input_values(readback, request.data or Data())
    target, declaration = request.target.record(variant.needs), EngineBuild(profile, definition.settings)
    plan = build_plan(readback.network, declaration, values, request.target, target["sms"], listener)
    outcome = {
        "target": target,
        "network": definition.digest,
        "by_passes": variant.placement is not None,
        "reads": definition.reads,
        # A recipe that reads more files may have found them by the names of these.
        "file_names": request.files if any(read["kind"] != "presence" for read in definition.reads) else None,
        "data_shapes": definition.shapes.from_data,
        "data_values": values,
        "optimization_level": definition.settings.optimization_level,
    }
    manifest = Manifest(
        record={"request": record, "outcome": outcome},
        name=request.name,
        files=request.files,
        precision=str(variant.precision),
        io=graph.io,
        profile=profile,
        layers=dict(Counter(node.kind for node in graph.nodes).most_common()),
        warnings=variant.warnings,
        plan_bytes=len(plan),
        plan_digest=digest.of_bytes(plan),
    )
    return manifest, plan
