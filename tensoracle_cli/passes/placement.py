"""Deciding what precision each layer gets. Nothing is rewritten here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tensoracle_cli.dtypes import LARGEST, SMALLEST_NORMAL, is_float
from tensoracle_cli.errors import PrecisionUnavailableError, listing
from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.ir.precision import FP32, Calibration, Float, Format, Precision
from tensoracle_cli.ir.products import Product, products_of
from tensoracle_cli.ir.reasons import Note, Reason, because
from tensoracle_cli.passes.policy import Rule, held
from tensoracle_cli.passes.regions import find_regions
from tensoracle_cli.passes.scales import LayerScales, Scales


@dataclass
class Placement:
    """What becomes of the layers of the plain graph. They go by index, which the layers that serve them share."""

    plain: Graph
    precision: Precision
    precisions: dict[int, Precision] = field(default_factory=dict)  # Only those that are not fp32.
    notes: dict[int, Note] = field(default_factory=dict)
    quantized: list[tuple[Product, LayerScales]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def of(self, node: Node) -> Precision:
        return self.precisions.get(node.index, FP32)


def place(graph: Graph, precision: Precision, rules: Sequence[Rule], scales: Scales) -> Placement:
    placement = Placement(graph, precision)
    layers = [node for node in graph.nodes if not graph.is_constant(node)]
    holds = held([node.name for node in layers], rules)
    wanted = {node: holds.get(node.name, precision) for node in layers}
    placement.notes = {node.index: Note(Reason.HELD) for node in layers if wanted[node] != precision}

    regions = find_regions(graph, {node: each.floats for node, each in wanted.items() if each.floats is not Float.FP32})
    placement.precisions = {node.index: Precision(None, floats) for node, floats in regions.narrow.items()}
    placement.notes |= {node.index: note for node, note in regions.notes.items()}
    too_large = {node: note for node, note in regions.notes.items() if note.reason is Reason.CONSTANT_TOO_LARGE}
    placement.warnings += [f"{note}; {node.name!r} stays in fp32" for node, note in too_large.items()]

    _choose_quantized(placement, wanted, regions.notes, scales)
    _require_something_narrow(placement, excused=bool(holds or too_large))
    return placement


def covers(format: Format | None, product: Product) -> bool:
    return format is None or format.convolutions or product.is_matmul


def _choose_quantized(
    placement: Placement, wanted: Mapping[Node, Precision], wide: Mapping[Node, Note], scales: Scales
) -> None:
    """`wide` has the layers that cannot be in the float that is wanted around them."""
    taken: dict[Format, list[Product]] = {}
    refused, remarks = [], []
    for node, product in products_of(placement.plain).items():
        if (format := wanted[node].format) is None:
            continue
        if not covers(format, product):
            placement.notes[node.index] = wide.get(node) or because(Reason.MATMULS_ONLY, format=format.name)
            continue
        found = wide.get(node) or product.obstacle or format.obstacle(product) or _scales(product, wanted[node], scales)
        if isinstance(found, Note):
            placement.notes[node.index] = found
            refused.append(f"{node.name} ({found})")
            continue
        placement.precisions[node.index] = wanted[node]
        placement.quantized.append((product, found))
        taken.setdefault(format, []).append(product)
        if remark := format.remark(product):
            placement.notes[node.index] = remark
            remarks.append(f"{node.name}: {remark}")
    for format, products in taken.items():
        format.admit(products)
    placement.warnings += [f"these layers stay wide: {listing(refused, 3)}"] if refused else []
    placement.warnings += [listing(remarks, 3)] if remarks else []


def _scales(product: Product, precision: Precision, scales: Scales) -> LayerScales | Note:
    format, floats = precision.format, precision.floats
    assert format
    if format.calibration is Calibration.NONE:
        return LayerScales()
    key, scale = f"{format.name}.{product.node.name}.input_scale", scales.of_input(format, product)
    if scale is None and product.node.op is Op.EINSUM:  # A scales file of release 0.1 has none for an Einsum.
        return because(Reason.NO_SCALE, key=key)
    if scale is None:
        raise PrecisionUnavailableError(
            f"the weights hold no scale {key!r}",
            hint=f"Run `tensoracle calibrate --precision {format.name}`, and name its file after the weights.",
        )
    if floats is not Float.FP32:
        # A small scale is raised to a normal number. That costs integer codes their digits, and float codes nothing.
        lowest, slack = SMALLEST_NORMAL[floats.dtype], 64 if is_float(format.codes or "") else 2
        if not lowest / slack <= scale <= LARGEST[floats.dtype]:
            return because(Reason.SCALE_OUT_OF_RANGE, scale=scale, floats=floats)
        scale = max(scale, lowest)
    return LayerScales(scale, scales.of_weights(format, product))


def _require_something_narrow(placement: Placement, *, excused: bool) -> None:
    """A network must never go by a precision's name in silence when no layer has it."""
    precision = placement.precision
    if precision in placement.precisions.values():
        return
    if excused:
        placement.warnings.append(f"no layer is left in {precision}")
        return
    layers = products_of(placement.plain) if precision.format else placement.plain.as_added
    reasons = [f"{node.name}: {placement.notes[node.index]}" for node in layers if node.index in placement.notes]
    raise PrecisionUnavailableError(
        f"no layer of this network can be {precision}",
        hint=f"{listing(reasons, 3)}."
        if reasons
        else f"{precision} applies to matmuls and convolutions with constant weights.",
    )
