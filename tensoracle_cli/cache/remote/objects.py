"""What an entry is in the store, and how each part is checked. Of a name from there, only hex digits are ever used."""

import platform
import re
import sys
from collections.abc import Mapping

from tensoracle_cli.cache import digest, layout
from tensoracle_cli.cache.manifest import MAX_BYTES, Manifest, parse_manifest
from tensoracle_cli.cache.remote.connection import Connection
from tensoracle_cli.errors import InputError

MANIFEST = "json"
USED = "used"
NAME = re.compile(
    r"(?P<stem>[0-9a-f]{16}/[0-9a-f]{32})\."
    r"(?P<part>json|used|[0-9a-f]{32}\.plan|[0-9a-f]{16}\.kernels)(?P<partial>\.[0-9a-f]{8}\.partial)?"
)


def folder_of(key: str) -> str:
    """The store's folder for every key with this prefix. A plan does not serve another system or CPU."""
    return digest.of_json([key[: layout.PREFIX_LENGTH], sys.platform, platform.machine()])[: layout.PREFIX_LENGTH]


def stem_of(key: str) -> str:
    return f"{folder_of(key)}/{key}"


def plan_name(stem: str, manifest: Manifest) -> str:
    """The name of a plan's object. It has its digest, so that two uploads at once cannot mix their parts."""
    return f"{stem}.{manifest.plan_digest}.plan"


def stems(sizes: Mapping[str, int]) -> list[str]:
    """The stems of the entries that are complete: a manifest goes up last."""
    found = filter(None, map(NAME.fullmatch, sorted(sizes)))
    return [name["stem"] for name in found if name["part"] == MANIFEST and not name["partial"]]


def manifest_of(store: Connection, stem: str, sizes: Mapping[str, int]) -> Manifest | None:
    """An entry's manifest, or None where it has just been pruned. Raises InputError where it is damaged."""
    name = f"{stem}.{MANIFEST}"
    if (content := store.get(name, sizes[name], MAX_BYTES)) is None:
        return None
    manifest = parse_manifest(content, name.partition("/")[2])
    if manifest.key != stem.partition("/")[2]:
        raise InputError("its manifest belongs to another key")
    if not NAME.fullmatch(plan_name(stem, manifest)) or sizes.get(plan_name(stem, manifest)) != manifest.plan_bytes:
        raise InputError("its plan is missing or has another length")
    return manifest


def plan_of(store: Connection, stem: str, manifest: Manifest) -> bytes | None:
    plan = store.get(plan_name(stem, manifest), manifest.plan_bytes, manifest.plan_bytes)
    if plan is not None and not manifest.describes(plan):
        raise InputError("its plan does not match its checksum")
    return plan
