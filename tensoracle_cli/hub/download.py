"""Getting a checkpoint's files from the Hub, or from the copy that an earlier download left."""

import logging
import sys
from pathlib import Path, PurePosixPath

from tensoracle_cli.errors import ExecutionError, InputError, TensoracleError, summary
from tensoracle_cli.hub.settings import CONFIG
from tensoracle_cli.process import progress

PREFIX = "hf:"
SMALL_FILES = (
    *("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json", "[0-9]_*/config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("vocab.txt", "vocab.json", "merges.txt", "bpe.codes", "*.model"),
    *("preprocessor_config.json", "processor_config.json", "generation_config.json", "adapter_config.json"),
)
_WEIGHTS = (
    "[0-9]_*/model.safetensors",
    "model-*-of-*.safetensors",
    "model.safetensors.index.json",
    "model.safetensors",
)
_SECONDS_TO_LIST = 10


def split_revision(text: str) -> tuple[str, str | None]:
    """The name and the revision in `hf:NAME@REVISION`."""
    name, _, revision = text.removeprefix(PREFIX).partition("@")
    return name, revision or None


def download(name: str, revision: str | None, *, with_weights: bool) -> Path:
    """The checkpoint's folder, whose name is its commit. No code and no pickle is fetched."""
    from huggingface_hub import hf_hub_download, utils

    if not sys.stderr.isatty():
        utils.disable_progress_bars()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    with progress.step(f"downloading {name}"):
        files = _listed(name, revision)
        try:
            folder = Path(hf_hub_download(name, CONFIG, revision=revision, local_files_only=files is None)).parent
        except Exception as error:  # Those of its HTTP library come through as they are.
            raise _explained(error, name, revision) from error
        # The weights come last, so that a folder that has them is whole.
        patterns = (*SMALL_FILES, *_WEIGHTS) if with_weights else SMALL_FILES
        wanted = [file for each in patterns for file in files or () if PurePosixPath("/", file).match(f"/{each}")]
        for file in (file for file in wanted if not (folder / file).exists()):
            try:
                hf_hub_download(name, file, revision=folder.name)
            except Exception as error:
                raise ExecutionError(
                    f"cannot download {file} of {name}: {summary(error.__cause__ or error)}"
                ) from error
    return folder


def _listed(name: str, revision: str | None) -> list[str] | None:
    """The checkpoint's files on the Hub. None where it cannot be reached, and what was downloaded must do."""
    from huggingface_hub import errors, model_info

    try:
        return [file.rfilename for file in model_info(name, revision=revision, timeout=_SECONDS_TO_LIST).siblings or ()]
    except errors.HfHubHTTPError:
        return []  # The download meets the same refusal, unless there is a copy.
    except Exception:
        return None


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
    if isinstance(cause, errors.RemoteEntryNotFoundError):
        return InputError(
            f"{name} has no {CONFIG} on the Hub", hint="Check the spelling. It must be a transformers model."
        )
    if isinstance(cause, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        hint = "Check the spelling. For a private model, set HF_TOKEN or run `hf auth login`."
        named = f"{name}@{revision}" if revision else name
        return InputError(f"the Hub has no model {named} that you may read", hint=hint)
    if isinstance(error, errors.LocalEntryNotFoundError):
        hint = "Check the network, and that HF_HUB_OFFLINE is not set. A folder with the checkpoint needs neither."
        return InputError(f"the Hub cannot be reached, and {name} has not been downloaded", hint=hint)
    return ExecutionError(f"cannot download {name}: {summary(error)}")
