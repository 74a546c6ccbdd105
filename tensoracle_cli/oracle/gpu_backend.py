"""The oracle on a GPU, through CuPy. It never uses TensorRT, so it stays an independent judge.

Floats live on the GPU. Integers stay where they were made, so that shapes are worked out on the host.
"""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from tensoracle_cli.arrays import Array, is_on_gpu, on_host, widen
from tensoracle_cli.dtypes import is_float
from tensoracle_cli.errors import ExecutionError, UnsupportedError
from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.ir.rounding import round_to
from tensoracle_cli.oracle.backend import Backend
from tensoracle_cli.oracle.ops import DATA_INPUTS, HOST_ONLY
from tensoracle_cli.process.listener import Listener

_PROBE = 1 + 2.0**-12  # fp32 holds it; TF32 and fp16, with ten bits of mantissa, round it to 1.
_TAKE_ARRAYS_ANYWHERE = (Op.CONSTANT, Op.SHAPE, Op.IDENTITY, Op.LOOP, Op.CONDITIONAL)


class GpuBackend(Backend):
    kind = "gpu"
    first_group = 64

    def __init__(self, gpu_name: str, listener: Listener) -> None:
        """Raises whatever CuPy does where it is missing or cannot work."""
        super().__init__()
        os.environ["CUPY_TF32"] = "0"  # It is read on import.
        import cupy

        self.name = f"the oracle on {gpu_name}"
        self._cupy = cupy
        self._listener = listener
        self._pool = cupy.get_default_memory_pool()
        self._require_true_fp32()
        free = cupy.cuda.runtime.memGetInfo()[0] + self._pool.free_bytes()
        self._capacity = min(free, self._pool.get_limit() or free)  # CUPY_GPU_MEMORY_LIMIT sets the limit.
        self.constant_bytes = self._capacity // 4
        self.activation_bytes = self._capacity // 8
        self.statistics_bytes = self._capacity // 8

    def _require_true_fp32(self) -> None:
        """This also needs cuBLAS and the compiler, so a CuPy that lacks them fails here."""
        x = self._cupy.asarray(np.full((256, 256), _PROBE, np.float32))
        product = x @ self._cupy.asarray(np.eye(256, dtype=np.float32))
        if on_host(product - round_to(product, "float16")).min() != _PROBE - 1:
            raise UnsupportedError("its fp32 products use TF32")

    @property
    def memory_bytes(self) -> int:
        return self._capacity

    @property
    def identity(self) -> list[str]:
        return [*super().identity, self.name, self._cupy.__version__]

    def put(self, x: Array) -> Array:
        must_move = not is_on_gpu(x) and x.dtype.kind == "f" and self._fits(x)
        return self._cupy.asarray(x) if must_move else x

    def _fits(self, x: Array) -> bool:
        """A layer needs a few copies of its largest array, in fp32. One that has no room for those goes to the host."""
        return x.size > 0 and (is_on_gpu(x) or 4 * x.size <= self._capacity // 8)

    def call(self, op: Callable[..., Any], graph: Graph, node: Node, inputs: list[Any], attrs: dict[str, Any]) -> Any:
        if node.op in _TAKE_ARRAYS_ANYWHERE:
            return op(*inputs, **attrs)
        data = inputs[: DATA_INPUTS.get(node.op)]
        parameters = map(on_host, inputs[len(data) :])
        arrays = [each for each in (*data, *attrs.values()) if isinstance(each, np.ndarray) or is_on_gpu(each)]
        has_gpu_data = any(map(is_on_gpu, arrays))
        types = [graph.tensors[tensor].dtype for tensor in node.outputs]
        is_wanted = has_gpu_data or any(map(is_float, types))
        # CuPy divides and raises integers through floats.
        is_known = node.op not in HOST_ONLY and not (node.op is Op.ELEMENTWISE and "int" in types[0])
        is_empty = any(each is not None and not each.size for each in inputs)
        is_on_the_gpu = is_wanted and is_known and not is_empty and all(map(self._fits, arrays))
        if has_gpu_data and not is_on_the_gpu:
            self.fell_back(f"layer {node.name!r} ({node.kind})")
        move: Callable[[Any], Any] = self._on_gpu if is_on_the_gpu else on_host
        return op(*map(move, data), *parameters, **{name: move(value) for name, value in attrs.items()})

    def _on_gpu(self, value: Any) -> Any:
        return self._cupy.asarray(widen(value)) if isinstance(value, np.ndarray) else value

    def fell_back(self, work: str) -> None:
        self._listener.debug(f"the oracle computed {work} on the host")

    def release(self) -> None:
        self._pool.free_all_blocks()

    def out_of_memory(self, doing: str) -> ExecutionError:
        return ExecutionError(
            f"the oracle ran out of memory {doing}, with {self._capacity / 2**30:.3g} GiB of the GPU's to use",
            hint="Try a smaller batch, or --oracle cpu.",
        )
