"""What a scales or policy file was made for, and noticing when that is not what it is used with."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.cache import digest
from tensoracle_cli.deferred import Deferred, digest_of
from tensoracle_cli.errors import InputError
from tensoracle_cli.ir.graph import Graph, is_automatic


def made_for_digests(graph: Graph) -> dict[str, str]:
    """Digests of the plain fp32 network's layers and of its weights. Stored files hold these: keep them stable."""
    nodes = graph.as_added
    values = (value for node in nodes for _, value in sorted(node.attrs.items()))
    return {
        "network": digest.of_json([[node.name, node.kind] for node in nodes]),
        "weights": digest.of_json([digest_of(each) for each in values if isinstance(each, np.ndarray | Deferred)]),
    }


def weights_digest(weights: Array) -> str:
    """A digest of one layer's fp32 weights, with the output channels first. Stored files hold these too."""
    return digest_of(weights)


def mismatch(
    path: Path, made_for: Mapping[str, str], now: Mapping[str, str], names: Iterable[str], verb: str
) -> str | None:
    """A warning where the file may no longer suit. Raises where its names may now mean other layers."""
    differing = [part for part in now if made_for.get(part, now[part]) != now[part]]
    if "network" in differing and any(map(is_automatic, names)):
        raise InputError(
            f"{path.name} was made for another network, and goes by automatic layer names, which shift",
            hint=f"Run `tensoracle {verb}` again, or name the layers in the recipe.",
        )
    if not differing:
        return None
    other = "another network" if "network" in differing else "other weights"
    return f"{path.name} was made for {other}; run `tensoracle {verb}` again if that is not intended"
