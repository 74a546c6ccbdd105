"""Which layers are kept at another precision: --keep and policy files."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tensoracle_cli.errors import InputError, listing, suggest
from tensoracle_cli.files import read_toml
from tensoracle_cli.ir.precision import FP32, Precision
from tensoracle_cli.quantization.formats import PRECISIONS, precision_names

if TYPE_CHECKING:
    from tensoracle_cli.ir.graph import Graph

FORMAT = 1
_KEYS = ("format", "precision", "made_for", "layers")


class Rule(NamedTuple):
    pattern: str  # A layer's name or a glob.
    precision: Precision

    def __str__(self) -> str:
        return f"{self.pattern}={self.precision}"


@dataclass(frozen=True)
class Policy:
    rules: tuple[Rule, ...] = ()
    precision: Precision | None = None  # What it was tuned for.
    made_for: Mapping[str, str] = field(default_factory=dict)
    path: Path | None = None


def parse_keep(text: str) -> Rule:
    """GLOB, or GLOB=PRECISION."""
    glob, equals, name = text.rpartition("=")
    return Rule(glob, PRECISIONS[name]) if equals and name in PRECISIONS else Rule(text, FP32)


def load_policy(path: Path) -> Policy:
    data = read_toml(path)
    if unknown := [key for key in data if key not in _KEYS]:
        raise InputError(f"{path} has an unknown key {unknown[0]!r}", hint=f"The keys are: {listing(_KEYS)}.")
    if data.get("format", FORMAT) != FORMAT:
        raise InputError(f"{path} has format {data['format']!r}, not {FORMAT}", hint="Upgrade tensoracle.")
    layers = data.get("layers", {})
    made_for = data.get("made_for", {})
    if not isinstance(layers, dict) or not isinstance(made_for, dict):
        raise InputError(f"layers and made_for in {path} must be tables")

    def precision(key: str, value: Any) -> Precision:
        if not isinstance(value, str) or value not in PRECISIONS:
            quoting = " Quote a name that has dots in it." if isinstance(value, dict) else ""
            hint = f"The precisions are: {precision_names()}.{quoting}"
            raise InputError(f"{key!r} in {path} must be a precision, not {value!r:.60}", hint=hint)
        return PRECISIONS[value]

    rules = tuple(Rule(name, precision(name, value)) for name, value in layers.items())
    return Policy(rules, precision("precision", data["precision"]) if "precision" in data else None, made_for, path)


def policy_text(policy: Policy, comment: str) -> str:
    import tomli_w

    layers: dict[str, str] = {}
    for pattern, precision in policy.rules:
        layers.pop(pattern, None)  # TOML takes each key once, and it is the last rule, in its place, that counts.
        layers[pattern] = str(precision)
    parts = (
        f"# {comment}\n" + tomli_w.dumps({"format": FORMAT, "precision": str(policy.precision)}),
        "# A layer's name or a glob, and the precision to keep it at. A later line wins.\n"
        + tomli_w.dumps({"layers": layers}),
        tomli_w.dumps({"made_for": dict(policy.made_for)}),
    )
    return "\n".join(parts)


def owner(name: str) -> str:
    """`dense:bias` belongs to `dense`."""
    head, colon, _ = name.rpartition(":")
    return head if colon and head and not head.endswith(":") else name


def kept_layers(graph: "Graph", rules: Iterable[Rule]) -> dict[str, Precision]:
    """The precision of each layer that a rule names. One for a layer or a module covers those that belong to it."""
    layers = [node for node in graph.nodes if not graph.is_constant(node)]
    exact: dict[str, list[str]] = {}
    for layer in layers:
        path = layer.module.split(".") if layer.module else []
        for form in {layer.name, owner(layer.name), *(".".join(path[:count]) for count in range(1, len(path) + 1))}:
            exact.setdefault(form, []).append(layer.name)
    found: dict[str, Precision] = {}
    for pattern, precision in rules:
        # As text first: automatic names have * and [ in them.
        matches = exact.get(pattern) or [name for form in exact if fnmatchcase(form, pattern) for name in exact[form]]
        if not matches:
            names = dict.fromkeys(layer.module or owner(layer.name) for layer in layers)
            raise InputError(f"{pattern!r} matches no layer", hint=suggest(pattern, names, "layers"))
        found |= dict.fromkeys(matches, precision)
    return found
