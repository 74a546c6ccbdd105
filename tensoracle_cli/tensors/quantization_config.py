"""What a quantized checkpoint's config.json, and the names of its tensors, say of how it is stored."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensoracle_cli.declaration import Shape
from tensoracle_cli.errors import InputError
from tensoracle_cli.files import read_text
from tensoracle_cli.tensors.stored import StoredTensor

_MAX_CONFIG_BYTES = 16 << 20
_METHODS = {"gptq": "GPTQ", "awq": "AWQ"}


def quantization_config(tensor: StoredTensor) -> dict[str, Any]:
    """The quantization_config in the config.json beside a tensor's file. Empty where there is none."""
    path = _config_path(tensor)
    if not path.is_file():
        return {}
    text = read_text(path, _MAX_CONFIG_BYTES)
    try:
        return dict(json.loads(text).get("quantization_config") or {})
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise _unreadable(tensor) from None


def declared_blocks(tensor: StoredTensor) -> list[Shape]:
    """The blocks that share a scale, as transformers' fine-grained fp8 and compressed-tensors write them."""
    config = quantization_config(tensor)
    try:
        groups = [group.get("weights") or {} for group in (config.get("config_groups") or {}).values()]
        blocks = [config.get("weight_block_size"), *(group.get("block_structure") for group in groups)]
        blocks += [(1, group["group_size"]) for group in groups if (group.get("group_size") or 0) > 0]
        found = [(int(rows), int(columns)) for rows, columns in filter(None, blocks)]
    except (ValueError, TypeError, AttributeError):
        raise _unreadable(tensor) from None
    return [block for block in found if min(block) > 0]


def packing_of(missing: str, stored: Mapping[str, StoredTensor]) -> str | None:
    """What to say where a weight is missing because the checkpoint has it packed, under another name."""
    layer = missing.removesuffix(".weight")
    packed = next((name for name in (f"{layer}.qweight", f"{layer}.weight_packed") if name in stored), None)
    if packed is None:
        return None
    if packed.endswith("weight_packed"):
        by_its_names = "compressed-tensors"
    else:
        by_its_names = "GPTQ" if f"{layer}.g_idx" in stored else "AWQ or GPTQ"
    method = str(quantization_config(stored[packed]).get("quant_method") or by_its_names)[:40]
    return f"this checkpoint is packed by {_METHODS.get(method, method)}: it has {packed} in the place of {missing}"


def _config_path(tensor: StoredTensor) -> Path:
    return tensor.path.with_name("config.json")


def _unreadable(tensor: StoredTensor) -> InputError:
    return InputError(f"{_config_path(tensor)} has no quantization_config that can be read")
