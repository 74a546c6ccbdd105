"""Getting a checkpoint's files from the Hub, or from the copy that an earlier download left."""

import logging
import sys
from pathlib import Path

from tensoracle_cli.errors import ExecutionError, InputError, TensoracleError, summary
from tensoracle_cli.process import progress

PREFIX = "hf:"
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.codes"]
_WEIGHTS = ["model.safetensors", "model-*-of-*.safetensors", "[0-9]_*/model.safetensors"]
_OTHER_FORMS = ["onnx/*", "openvino/*", "coreml/*", "original/*", "runs/*", "checkpoint-*/*", ".*"]


def split_revision(text: str) -> tuple[str, str | None]:
    """The name and the revision in `hf:NAME@REVISION`."""
    name, _, revision = text.removeprefix(PREFIX).partition("@")
    return name, revision or None


def download(name: str, revision: str | None, *, with_weights: bool) -> Path:
    """The checkpoint's folder, whose name is its commit. No code and no pickle is fetched."""
    from huggingface_hub import snapshot_download, utils

    if not sys.stderr.isatty():
        utils.disable_progress_bars()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    wanted = [*_SMALL_FILES, *_WEIGHTS] if with_weights else _SMALL_FILES
    try:
        with progress.step(f"downloading {name}"):
            folder = snapshot_download(name, revision=revision, allow_patterns=wanted, ignore_patterns=_OTHER_FORMS)
    except Exception as error:  # Those of its HTTP library come through as they are.
        raise _explained(error, name, revision) from error
    return Path(folder)


def _explained(error: Exception, name: str, revision: str | None) -> TensoracleError:
    from huggingface_hub import errors

    # With no copy to fall back on, it wraps the Hub's refusal in an error about that copy.
    cause = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(cause, errors.HFValidationError):
        return InputError(f"{name!r} is not a name on the Hub", hint="Write hf:OWNER/MODEL, or give a folder's path.")
    if isinstance(cause, errors.GatedRepoError):
        hint = "Accept its terms on its page, and then set HF_TOKEN or run `hf auth login`."
        return InputError(f"{name} is gated, and you have no access to it", hint=hint)
    if isinstance(cause, errors.RevisionNotFoundError):
        return InputError(f"{name} has no revision {revision!r}")
    if isinstance(cause, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        hint = "Check the spelling. For a private model, set HF_TOKEN or run `hf auth login`."
        return InputError(f"the Hub has no model {name} that you may read", hint=hint)
    if isinstance(error, errors.LocalEntryNotFoundError):
        hint = "Check the network, and that HF_HUB_OFFLINE is not set. A folder with the checkpoint needs neither."
        return InputError(f"the Hub cannot be reached, and {name} has not been downloaded", hint=hint)
    return ExecutionError(f"cannot download {name}: {summary(error)}")
