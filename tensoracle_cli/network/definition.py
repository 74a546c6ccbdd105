"""A network under construction, with what TensorRT does not keep: the memory of its weights and the user's lines."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.declaration import format_shape
from tensoracle_cli.deferred import FEWEST, Deferred
from tensoracle_cli.errors import InputError, Origin
from tensoracle_cli.ir.operators import WEIGHT_ATTRIBUTES
from tensoracle_cli.network.attributes import downcast
from tensoracle_cli.network.facade import borrowed_weights, facade
from tensoracle_cli.network.library import Loaded
from tensoracle_cli.network.log import users_line
from tensoracle_cli.network.memory import is_borrowed
from tensoracle_cli.network.reservations import Reservations


def shape_of(tensor: Any) -> tuple[int, ...] | None:
    """A tensor's shape. None, with the reason in the log, where the layer that makes it has a wrong shape or type."""
    try:
        return tuple(tensor.shape)
    except (ValueError, RuntimeError):
        return None


class Network:
    def __init__(self, loaded: Loaded, recognize: Callable[[Array], Deferred | None] = lambda _: None) -> None:
        """`recognize` knows the arrays that need no copy, since a file has them."""
        self.recognize = recognize
        self.reservations = Reservations()
        self.trt = loaded.trt
        self.log = loaded.log
        self.log.errors.clear()
        self.raw = loaded.builder.create_network(1 << int(self.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        self.origins: dict[int, Origin | None] = {}
        self.alive: list[object] = []
        self.modules: Mapping[str, str] = {}  # ONNX node -> the PyTorch module that it came from.

    def for_recipe(self) -> Any:
        return _NetworkProxy(self, self.raw)

    def weights(self, array: Array | Deferred) -> Any:
        if isinstance(array, Deferred) and array.size >= FEWEST:
            return self.reservations.reserve(array)
        weights, data = borrowed_weights(np.asarray(array))
        # Memory that was read back from this network lives as long as it does. Holding it here would also make a
        # cycle, and through an array, which the garbage collector cannot see into.
        if not is_borrowed(data, self):
            self.alive.append(data)
        return weights

    def note_origins(self, origin: Origin | None) -> None:
        """Give this line to the layers that have been added since the last call."""
        for index in range(len(self.origins), self.raw.num_layers):
            self.origins[index] = origin

    def require_quiet_log(self) -> None:
        if self.log.errors:
            raise self.refusal()

    def refusal(self, index: int | None = None) -> InputError:
        """The logged errors, at the line of the layer at fault, which may be well before the line that noticed."""
        noticed_at = self.log.errors[0].origin if self.log.errors else None
        reason = self.log.reason() or "a shape cannot be inferred"
        if index is None:
            named = (i for i in range(self.raw.num_layers) if f"({self.raw.get_layer(i).name}: " in reason)
            index = next(named, None)
        if index is None:
            return InputError(f"TensorRT refused this: {reason}", origin=noticed_at)
        layer = self.raw.get_layer(index)
        with self.log.ignored():
            shapes = [shape_of(layer.get_input(k)) for k in range(layer.num_inputs) if layer.get_input(k) is not None]
        given = ", ".join(f"shape {format_shape(shape)}" for shape in shapes if shape is not None)
        return InputError(
            f"TensorRT refused the layer {layer.name!r}: {reason}",
            hint=f"Its inputs have {given}." if given else None,
            origin=self.origins.get(index) or noticed_at,
        )

    def replace_output(self, old: Any, new: Any) -> None:
        """Put a tensor in an output's place, with its name and position."""
        outputs = [self.raw.get_output(i) for i in range(self.raw.num_outputs)]
        name = old.name
        old.name = f"{old.name}:before"
        new.name = name
        for tensor in outputs:
            self.raw.unmark_output(tensor)
        for tensor in outputs:
            self.raw.mark_output(new if tensor is old else tensor)


class _Proxy:
    """Stands for a TensorRT object in a recipe's hands. Arrays given to it are copied, or found in their file."""

    def __init__(self, network: Network, target: Any) -> None:
        vars(self).update(_network=network, _target=target)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._target)  # So that isinstance works as it does on the real object.

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._target, name)
        if name in WEIGHT_ATTRIBUTES:
            self._network.reservations.make_real(found)
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, self._owned(value) if name in WEIGHT_ATTRIBUTES else value)

    def _owned(self, value: Any) -> Any:
        array = getattr(value, "floats", None) if isinstance(value, facade().Weights) else value
        if isinstance(array, np.ndarray) and (deferred := self._network.recognize(array)):
            self._network.alive.append(deferred)
            return self._network.weights(deferred)
        if isinstance(value, np.ndarray):
            value = facade().Weights(value)
        self._network.alive.append(value)
        return value


class _NetworkProxy(_Proxy):
    def __getattr__(self, name: str) -> Any:
        found = getattr(self._target, name)
        return partial(self._call, name, found) if name.startswith("add_") or name == "get_layer" else found

    def __len__(self) -> int:
        return int(self._target.num_layers)

    def __getitem__(self, index: int) -> Any:
        return self._guarded(self._target[index])

    def adopt(self, parser: Any) -> Any:
        """The real network, for an ONNX parser, which owns the weights that it adds."""
        self._network.alive.append(parser)
        return self._target

    def _call(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if name.startswith(("add_constant", "add_convolution", "add_deconvolution", "add_scale")):
            # A shape may be given as an array too, and comes before the weights.
            first = 1 if name == "add_constant" else 2 if name.startswith("add_scale") else 3
            args = (*args[:first], *map(self._owned, args[first:]))
            kwargs = {key: value if "shape" in key else self._owned(value) for key, value in kwargs.items()}
        made = method(*args, **kwargs)
        if made is None and name == "add_input":
            reason = self._network.log.reason()
            taken = "knownInput" in reason  # All that TensorRT says of it is the text of a C++ condition.
            raise InputError(
                "two inputs have one name" if taken else f"TensorRT refused this: {reason}", origin=users_line()
            )
        self._network.note_origins(users_line())
        if made is None:
            self._network.require_quiet_log()
        return self._guarded(made)

    def _guarded(self, made: Any) -> Any:
        kind = type(downcast(made, self._network.trt) if type(made) is self._network.trt.ILayer else made).__name__
        holds_weights = kind in ("IConstantLayer", "IConvolutionLayer", "IDeconvolutionLayer", "IScaleLayer")
        return _Proxy(self._network, made) if holds_weights else made
