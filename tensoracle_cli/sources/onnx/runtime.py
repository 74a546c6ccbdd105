"""onnxruntime as an independent judge. It is given the file as it is, with none of our repairs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tensoracle_cli.arrays import Array, widen
from tensoracle_cli.errors import UnsupportedError
from tensoracle_cli.sources.onnx.editing import name_of


class Runtime:
    def __init__(self, path: Path, *, every_value: bool = False) -> None:
        try:
            import onnxruntime
        except ImportError:
            raise UnsupportedError("onnxruntime is not installed", hint="Install the [onnxruntime] extra.") from None
        self._path = path
        model = onnx.load(path, "protobuf", load_external_data=False)
        self.version: str = onnxruntime.__version__
        self._types = {each.name: each.type.tensor_type.elem_type for each in model.graph.input}
        # Value -> the name and the operator of its node, in the file's order.
        self.makers = {made: (name_of(n), n.op_type) for n in model.graph.node for made in filter(None, n.output)}
        if every_value:
            outputs = {each.name for each in model.graph.output}
            model.graph.output.extend(helper.make_empty_tensor_value_info(n) for n in self.makers if n not in outputs)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # Some change results.
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(path.resolve().parent)
        )
        with self._refusals():
            source = model.SerializeToString() if every_value else str(path)
            self._session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Run the file in onnxruntime. Its inputs and outputs are fp32, as ours are."""
        given = {
            name: array.astype(helper.tensor_dtype_to_np_dtype(self._types[name])) for name, array in inputs.items()
        }
        names = [each.name for each in self._session.get_outputs()]
        with self._refusals():
            found: list[Any] = self._session.run(names, given)
        arrays = {name: widen(value) for name, value in zip(names, found, strict=True) if isinstance(value, np.ndarray)}
        return {name: each.astype(np.float32) if each.dtype.kind == "f" else each for name, each in arrays.items()}

    @contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # Its errors have no base class of their own.
            reason = " ".join(str(error).rpartition(" : ")[2].split())[:400]
            raise UnsupportedError(
                f"onnxruntime {self.version} cannot run {self._path}: {reason}",
                hint="Give --reference a file of the model's own outputs.",
            ) from error
