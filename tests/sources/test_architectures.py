"""Tiny random models of many architectures give PyTorch's outputs, at a shape that was neither traced nor probed."""

import numpy as np
import pytest

from helpers import inputs
from helpers.checkpoints import ARCHITECTURES, needs_hub, write_checkpoint

pytestmark = needs_hub
IN_CI = ("GPT2LMHeadModel", "WhisperForConditionalGeneration")
SIZES = {"input_ids": (5, 37), "input_values": (5, 4321), "pixel_values": (5, 3, 75, 110)}


def batch_for(described):
    random = np.random.default_rng(1)
    specs = {each["name"]: each["shape"] for each in described}
    main = next(iter(specs))
    shape = [SIZES.get(main, [5])[axis] if size < 0 else size for axis, size in enumerate(specs[main])]
    is_real = np.arange(shape[-1]) < shape[-1] - 4 * np.arange(5)[:, None]
    made = {
        main: random.integers(5, 96, shape) if main == "input_ids" else random.normal(size=shape).astype(np.float32),
        "attention_mask": is_real.astype(np.int64),
        "token_type_ids": random.integers(0, 2, shape),
        "pixel_mask": np.repeat(is_real[:, None], shape[-2], 1).astype(np.int64),
    }
    return {name: made[name] for name in specs}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_architecture_gives_pytorchs_outputs(cli, long, architecture):
    if not long and architecture not in IN_CI:
        pytest.skip("--long runs every architecture")
    import torch

    model = write_checkpoint("model", architecture)
    model.set_attn_implementation("eager")
    described = cli("inspect", "model", "-p", "fp32", "--json").json
    batch = batch_for(described["inputs"])
    if architecture == "BartForSequenceClassification":  # It reads the last of two end-of-text tokens.
        batch["input_ids"][:, 7] = model.config.eos_token_id
        batch["input_ids"][np.arange(5), batch["attention_mask"].sum(1) - 1] = model.config.eos_token_id
    with torch.no_grad():
        tower = model.get_encoder() if architecture.endswith("ForConditionalGeneration") else model
        expected = tower(**{name: torch.from_numpy(array) for name, array in batch.items()})
    np.savez("expected.npz", **{each["name"]: expected[each["name"]].numpy() for each in described["outputs"]})
    given = [*inputs(**batch), "--reference", "expected.npz"]
    rows = cli("check", "model", *given, "-p", "fp32", "-p", "fp16", "--json").json["precisions"]
    assert rows["fp32"]["predicted"].keys() == {each["name"] for each in described["outputs"]}
    for precision, most in (("fp32", 2e-5), ("fp16", 0.02)):
        assert rows[precision]["status"] == "reported", rows[precision]["reason"]
        assert max(each["relative_l2_error"] for each in rows[precision]["predicted"].values()) < most
    assert cli("build", "model", "-p", "fp16", "--sm", 89, "--json").json["cache"] == "miss"
