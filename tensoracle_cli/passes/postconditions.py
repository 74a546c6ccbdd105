"""What must hold after a pass. A graph that fails here would give a plan that is not what its reports say."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from tensoracle_cli.dtypes import is_float
from tensoracle_cli.errors import BuildError
from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.operators import PRODUCTS, RESHAPES, RETYPABLE, WEIGHT_ATTRIBUTES, Op
from tensoracle_cli.ir.precision import Calibration, Precision
from tensoracle_cli.passes.placement import Placement


def require_sound(graph: Graph, plain: Graph, made_by: str) -> None:
    for problem in (*_dangling(graph), *_interface(graph, plain)) or _disagreeing_types(graph, plain):
        raise _fault(f"after {made_by}, {problem}")


def require_as_placed(graph: Graph, placement: Placement) -> None:
    serving = defaultdict(list)
    for node in graph.nodes:
        if not graph.is_constant(node):
            serving[node.index].append(node)
    for layer in placement.plain.nodes:
        if layer.outputs and not _has(graph, placement.plain, layer, serving[layer.index], placement.of(layer)):
            raise _fault(f"layer {layer.name!r} is reported as {placement.of(layer)}, and is not")


def _fault(problem: str) -> BuildError:
    return BuildError(problem, hint="This is a fault in tensoracle. --keep can hold the layer in fp32.")


def _dangling(graph: Graph) -> Iterator[str]:
    known = set(graph.inputs.values())
    for node in graph.nodes:
        fed_back = node.reads[1:] if node.op is Op.RECURRENCE else ()
        if not all(tensor in known or (tensor in fed_back and tensor in graph.producer) for tensor in node.reads):
            yield f"layer {node.name!r} reads a tensor that nothing has made"
        if known.intersection(node.outputs):
            yield f"layer {node.name!r} makes a tensor that another has made"
        known.update(node.outputs)
    if not known.issuperset(graph.outputs.values()):
        yield "nothing makes one of the outputs"


def _interface(graph: Graph, plain: Graph) -> Iterator[str]:
    if set(graph.outputs.values()) <= graph.tensors.keys() and graph.io != plain.io:
        yield "the inputs or outputs have changed"
    before, after = (Counter(node.name for node in each.nodes) for each in (plain, graph))
    yield from (f"two layers are called {name!r}" for name, count in after.items() if count > max(1, before[name]))


def _disagreeing_types(graph: Graph, plain: Graph) -> Iterator[str]:
    originals = {node.index: node for node in plain.nodes}
    for node in graph.nodes:
        types, original = _types(graph, node), originals[node.index]
        if node.op is Op.SHAPE or (node.op is original.op and types == _types(plain, original)):
            continue
        if node.op in RETYPABLE:
            agree = len(set(filter(is_float, types))) <= 1
        elif node.op is Op.QUANTIZE:
            agree = types[0] == types[1]
        elif node.op is Op.DEQUANTIZE:
            agree = types[1] == types[-1]
        else:
            agree = node.op in (Op.CAST, Op.CONSTANT)
        if not agree:
            yield f"layer {node.name!r} mixes the types {', '.join(dict.fromkeys(types))}"


def _types(graph: Graph, node: Node) -> list[str]:
    own = [node.attrs[name].dtype.name for name in WEIGHT_ATTRIBUTES if node.attrs.get(name) is not None]
    return [*(graph.tensors[t].dtype for t in node.reads), *own, *(graph.tensors[t].dtype for t in node.outputs)]


def _has(graph: Graph, plain: Graph, layer: Node, serving: list[Node], precision: Precision) -> bool:
    (result, *_), format = layer.outputs, precision.format
    is_retypable = (
        result in graph.tensors and plain.tensors[result].dtype == "float32" and result not in plain.constants
    )
    if is_retypable and graph.tensors[result].dtype != precision.floats.dtype:
        return False
    products = [node for node in serving if node.op in PRODUCTS]
    found = [codes for node in products for tensor in node.reads if (codes := _codes_behind(graph, tensor))]
    if format is None:
        return not found
    if format.codes is None:
        return bool(serving) and not products
    operands = 2 if format.calibration is Calibration.NEEDED else 1
    return len(products) == 1 and len(found) >= operands and set(found) == {format.codes}


def _codes_behind(graph: Graph, tensor: int) -> str | None:
    """The quantized type that an operand was in, where only reshapes and casts have come since."""
    node = graph.producer.get(tensor)
    while node and (node.op in RESHAPES or node.op is Op.CAST):
        node = graph.producer.get(node.reads[0])
    return graph.tensors[node.reads[0]].dtype if node and node.op is Op.DEQUANTIZE else None
