"""Turning whatever a recipe raises into one error that points at the recipe's own line."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from tensoracle_cli.errors import InputError, Origin, PrecisionUnavailableError, TensoracleError, suggest
from tensoracle_cli.ir.precision import FP32, AnyPrecision
from tensoracle_cli.network.definition import Network
from tensoracle_cli.network.log import is_users
from tensoracle_cli.tensors.weights import MissingWeightError, Weights

_UNKNOWN_TO_NUMPY = ("bfloat16", "float8")


@contextmanager
def explained(network: Network, weights: Weights, precision: AnyPrecision) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        failure = _failure(error, network, weights, precision)
        failure.origin = failure.origin or _origin(error)
        if failure is error:
            raise
        raise failure from error


def _failure(error: BaseException, network: Network, weights: Weights, precision: AnyPrecision) -> TensoracleError:
    if isinstance(error, KeyError) and error.args:
        name = error.name if isinstance(error, MissingWeightError) else error.args[0]
        if precision != FP32 and isinstance(name, str) and name.endswith("scale"):
            hint = suggest(name, weights, "tensors")
            return PrecisionUnavailableError(f"the weights have no {precision} scale {name!r}", hint=hint)
        if not isinstance(error, TensoracleError) and isinstance(name, str) and weights and name not in weights:
            return InputError(
                f"the recipe looked up {name!r}, which is not there", hint=suggest(name, weights, "tensors")
            )
    if isinstance(error, TensoracleError):
        return error
    if isinstance(error, SystemExit):
        return InputError(f"the recipe called sys.exit({error.code!r})")
    if isinstance(error, SyntaxError):
        origin = Origin(error.filename, error.lineno) if error.filename and error.lineno else None
        return InputError(f"the recipe has a syntax error: {error.msg}", origin=origin)
    if network.log.errors:
        return network.refusal()
    # The bindings' TypeError goes on to print every argument, weights included.
    message = f"the recipe raised {type(error).__name__}: {str(error).split('Invoked with')[0].strip()[:600]}"
    return InputError(message, hint=_hint(error, weights))


def _hint(error: BaseException, weights: Weights) -> str | None:
    if not weights.paths and "None" in str(error):
        return "No WEIGHTS were given, so `path` is None."
    in_safetensors = any("safetensors" in frame.filename for frame in traceback.extract_tb(error.__traceback__))
    if in_safetensors or any(name in str(error) for name in _UNKNOWN_TO_NUMPY):
        return "Use tensoracle_cli.load_weights(path), which reads bf16, fp8, folders and shards."
    return None


def _origin(error: BaseException) -> Origin | None:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    return Origin(frames[-1].filename, frames[-1].lineno or 0) if frames else None
