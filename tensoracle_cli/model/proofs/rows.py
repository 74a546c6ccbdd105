"""Finding on the oracle whether a batch's rows are independent, so that a server may join requests into one."""

from collections.abc import Mapping

from tensoracle_cli.declaration import InputShape
from tensoracle_cli.errors import TensoracleError
from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.model.proofs.probes import agree, float_ranges, probe_inputs, small_shapes
from tensoracle_cli.oracle.evaluate import Oracle
from tensoracle_cli.process import progress

_ROWS = 2
_OTHER_SIZES = 5  # So that no other axis is taken for the batch's.


def has_independent_rows(graph: Graph, profile: Mapping[str, InputShape]) -> bool:
    """Whether each row of every output is what that row of the inputs gives alone. False where it cannot be shown."""
    shapes = {name: (_ROWS, *shape[1:]) for name, shape in small_shapes(graph, profile, _OTHER_SIZES).items()}
    batch = probe_inputs(graph, shapes, float_ranges(graph)[0], {})
    for array in batch.values():
        if array.dtype.kind != "f" and array.ndim > 1:  # They are all ones, and the rows must differ.
            array[-1, array.shape[1] // 2 + 1 :] = 0
    oracle = Oracle(graph)
    try:
        with progress.step("finding whether the rows of a batch are independent"):
            together = oracle.run(batch)
            alone = [oracle.run({name: array[row : row + 1] for name, array in batch.items()}) for row in range(_ROWS)]
    except TensoracleError:
        return False
    return all(
        whole.shape[:1] == (_ROWS,)
        and each[name].shape == (1, *whole.shape[1:])
        and agree(whole[row : row + 1], each[name])
        for name, whole in together.items()
        for row, each in enumerate(alone)
    )
