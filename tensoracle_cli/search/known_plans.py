"""What an earlier search learnt of a config: its plan and its size. A second search then need not lower its graph."""

import json
from pathlib import Path

from tensoracle_cli.cache import layout, store
from tensoracle_cli.cache.manifest import parse_manifest
from tensoracle_cli.cache.work import Item
from tensoracle_cli.evaluation.reference import Fp32Reference
from tensoracle_cli.model.config import BuildConfig
from tensoracle_cli.network import fingerprint
from tensoracle_cli.plans.cached import Built
from tensoracle_cli.plans.requests import request_for
from tensoracle_cli.quantization.shares import Shares


class KnownPlans:
    """The key has the network as it was read, and all of the request. It has no paths, which a search makes anew."""

    def __init__(self, fp32: Fp32Reference) -> None:
        definition = fp32.plain.definition
        target = fp32.model.target
        self._fp32 = fp32
        # Such a network is not all that decides a plan.
        self._is_usable = fingerprint.is_whole(definition.graph) and not definition.has_own_types
        network = [fingerprint.of_names(definition.graph), definition.digest_of_the_rest, repr(definition.declaration)]
        sizes = [str(fp32.plain.shapes.profiles), fp32.digests if definition.shape_inputs else None]
        self._work = fp32.work("candidates", network, sizes, str(target.gpu), target.sm)

    def plan(self, config: BuildConfig) -> Built | None:
        """Without its bytes. It may have been built a moment ago, by a side build."""
        if not self._is_usable:
            return None
        fp32 = self._fp32
        if item := self._work.load(["plan", self._key(config)]):
            manifest = parse_manifest(json.dumps(item.facts), Path(layout.MANIFEST))
            entry = manifest.identity and store.find(manifest.identity, fp32.model.target.accepts, load=False)[0]
            if entry and entry.manifest.plan_digest == manifest.plan_digest:
                return Built(
                    store.Entry(entry.folder, manifest), "hit", remote=fp32.plans.remote_for(manifest.identity)
                )
        built = fp32.plans.by_shortcut(request_for(fp32.model.source, fp32.model.target, config, fp32.model.samples))
        if built is None or built.entry.manifest.record["outcome"]["network"] != fp32.plain.definition.digest:
            return None
        self.add_plan(config, built)
        return built

    def add_plan(self, config: BuildConfig, built: Built) -> None:
        if self._is_usable:
            self._work.save(["plan", self._key(config)], Item({}, built.entry.manifest.to_json()))

    def size(self, config: BuildConfig) -> tuple[Shares, int] | None:
        """Its shares of the arithmetic, and the bytes of its weights."""
        item = self._work.load(["size", self._key(config)]) if self._is_usable else None
        return item and (Shares(*item.facts[0]), item.facts[1])

    def add_size(self, config: BuildConfig, shares: Shares, weight_bytes: int) -> None:
        if self._is_usable:
            self._work.save(["size", self._key(config)], Item({}, [shares, weight_bytes]))

    def _key(self, config: BuildConfig) -> object:
        model = self._fp32.model
        return [request_for(model.source, model.target, config).record(), list(map(str, config.rules)), config.widen]
