"""Listing, verifying and pruning the store. Here a store that fails is an error."""

import os
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tensoracle_cli.cache import digest
from tensoracle_cli.cache.maintenance import Listed, Pruned, evict
from tensoracle_cli.cache.remote import objects
from tensoracle_cli.cache.remote.connection import READ_ONLY, URL, Connection
from tensoracle_cli.errors import InputError

_UPLOAD_LASTS = 86400  # Seconds. A younger part with no manifest may belong to an upload that is under way.


@dataclass(frozen=True)
class Stored(Listed):
    names: Sequence[str] = ()


class RemoteCache:
    def __init__(self) -> None:
        if not (url := os.environ.get(URL)):
            raise InputError(f"--remote needs {URL}", hint="Set it to a URL such as s3://bucket/plans.")
        self._store = Connection(url)
        self.shown = self._store.shown
        self._sizes = {name: size for name, size in self._store.sizes().items() if objects.NAME.fullmatch(name)}
        if not self._sizes:
            self._store.require_exists()
        self._parts: dict[str, list[str]] = defaultdict(list)
        for name in sorted(self._sizes):
            self._parts[name.partition(".")[0]].append(name)

    def listed(self, *, deep: bool = False) -> list[Stored]:
        """Most recently used first."""
        found = [entry for stem in objects.stems(self._sizes) if (entry := self._look_at(stem, deep))]
        return sorted(found, key=lambda entry: -entry.last_used)

    def verify(self) -> list[Stored]:
        """Downloads everything."""
        return self.listed(deep=True)

    def _look_at(self, stem: str, deep: bool) -> Stored | None:
        manifest = None
        problem = None
        names = [name for name in self._parts[stem] if not name.endswith(".partial")]
        try:
            if (manifest := objects.manifest_of(self._store, stem, self._sizes)) is None:
                return None
            names = [name for name in names if not name.endswith(".plan") or name == objects.plan_name(stem, manifest)]
            if deep:
                objects.plan_of(self._store, stem, manifest)
                self._check_kernels(names)
        except InputError as error:
            problem = error.message
        used = max(self._store.written_at(name) for name in names if name.endswith((objects.MANIFEST, objects.USED)))
        return Stored(stem.partition("/")[2], sum(self._sizes[name] for name in names), used, manifest, problem, names)

    def _check_kernels(self, names: list[str]) -> None:
        for name in (name for name in names if name.endswith(".kernels")):
            if (content := self._store.get(name, self._sizes[name])) is not None and digest.unsealed(content) is None:
                raise InputError("its compiled kernels do not match their checksum")

    def prune(self, *, unused_for: float | None, max_bytes: int | None, everything: bool, dry_run: bool) -> Pruned:
        if self._store.is_read_only and not dry_run:
            raise InputError(f"{READ_ONLY} is set, so nothing is removed", hint="Unset it, or pass --dry-run.")

        def remove(names: Sequence[str]) -> bool:
            # The manifest first, so that nobody finds half an entry.
            for name in [] if dry_run else sorted(names, key=lambda name: not name.endswith(objects.MANIFEST)):
                self._store.remove(name)
            return True

        entries = self.listed()
        debris = [
            name
            for name in self._sizes.keys() - {name for entry in entries for name in entry.names}
            if everything or time.time() - self._store.written_at(name) > _UPLOAD_LASTS
        ]
        removed, _, kept = evict(entries, unused_for, max_bytes, everything, lambda each: remove(each.names))
        remove(debris)
        return Pruned(removed, [], sum(self._sizes[name] for name in debris), kept, dry_run)
