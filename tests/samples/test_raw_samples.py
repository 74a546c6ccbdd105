"""Texts and pictures through a processor, into models that give their inputs back."""

import json
from pathlib import Path

import numpy as np
import pytest

from helpers import RECIPES, inputs, normal, onnx_model
from helpers.checkpoints import (
    VOCABULARY,
    needs_samples,
    sentences,
    write_image_processor,
    write_lines,
    write_tokenizer,
)

pytestmark = needs_samples


def echo(shape="[batch, sequence]", names=("input_ids", "attention_mask", "token_type_ids"), kind="int64"):
    given, back = (", ".join(f"{kind}{shape} {prefix}{name}" for name in names) for prefix in ("", "same_"))
    body = " ".join(f"same_{name} = Identity({name})" for name in names)
    return onnx_model(f"echo ({given}) => ({back}) {{ {body} }}")


def batches(cli, model, *arguments, output="input_ids"):
    """Each batch's array, in the order of the files' names."""
    result = cli("run", model, "--samples", *arguments, "-o", "out", "--json")
    assert sorted(result.json["files"]) == result.json["files"]
    return [np.load(file)[f"same_{output}"] for file in result.json["files"]], result.err


def words(ids):
    return [" ".join(VOCABULARY[each] for each in row) for row in ids]


def test_texts_are_batched_in_order_padded_and_cut_short(cli):
    lines = sentences(23, longest=9)
    write_tokenizer("tokens", model_max_length=8)
    found, said = batches(cli, echo(), write_lines("t.txt", lines), "--processor", "tokens", "--batch-size", 2)
    assert [len(each) for each in found] == [2] * 11 + [1]
    expected = [f"[CLS] {' '.join(line.split()[:6])} [SEP]" for line in lines]
    assert [row.replace(" [PAD]", "") for each in found for row in words(each)] == expected
    assert all(each[:, -1].any() for each in found)
    assert f"{sum(len(line.split()) > 6 for line in lines)} of the 23 texts were cut short, to 8 tokens" in said


def test_pairs_are_grouped_and_have_token_types(cli):
    pairs = [("cat", "the cat sat"), ("dog", "a dog"), ("cat", "mat")]
    write_lines("t.jsonl", [json.dumps({"q": query, "p": passage}) for query, passage in pairs])
    flags = ("--column", "q", "--column", "p", "--group", "q", "--processor", write_tokenizer("tokens"))
    found, _ = batches(cli, echo(), "t.jsonl", *flags)
    assert words(found[0]) == ["[CLS] cat [SEP] the cat sat [SEP]", "[CLS] cat [SEP] mat [SEP] [PAD] [PAD]"]
    assert np.load("out/000001.npz")["same_token_type_ids"].tolist() == [[0, 0, 0, 1, 1, 1]]


def test_batches_fit_a_model_of_fixed_sizes_whose_folder_has_the_tokenizer(cli):
    write_tokenizer(".")
    model = echo("[2, 6]", ("input_ids", "attention_mask"), "int32")
    found, _ = batches(cli, model, write_lines("t.txt", ["cat", "dog sat"]))
    assert words(found[0]) == ["[CLS] cat [SEP] [PAD] [PAD] [PAD]", "[CLS] dog sat [SEP] [PAD] [PAD]"]
    refused = cli("check", model, "--samples", write_lines("t.txt", ["cat"] * 3), code=2)
    assert "the batch from t.txt:3 has 1 row, and the model takes 2" in refused.err
    assert (
        "--max-length is 9, and the model takes at most 6"
        in cli("check", model, "--samples", "t.txt", "--max-length", 9, code=2).err
    )


def test_a_model_with_no_mask_is_never_padded(cli):
    given = (echo(names=["ids"]), write_lines("t.txt", ["cat", "dog sat"]), "--processor", write_tokenizer("tokens"))
    assert [each.shape for each in batches(cli, *given, output="ids")[0]] == [(1, 3), (1, 4)]
    assert (
        "t.txt:1 would need padding" in cli("check", given[0], "--samples", *given[1:], "--batch-size", 2, code=2).err
    )


def test_our_padding_is_left_out_of_a_recipes_errors(cli):
    cli("example", "bert", ".")
    lines = sentences(6)
    command = ("check", RECIPES / "bert.py", "weights.safetensors", "-p", "fp16", "--json")
    result = cli(*command, "--samples", write_lines("t.txt", lines), "--processor", write_tokenizer("tokens"))
    found = result.json["precisions"]["fp16"]["predicted"]
    assert found["last_hidden_state"]["element_count"] == 64 * sum(len(line.split()) + 2 for line in lines)
    assert found["embedding"]["element_count"] == 64 * 6


def test_a_plan_for_texts_serves_more_than_its_samples_and_its_gate_passes_on_others(cli):
    model = onnx_model(
        """classify (int64[batch, sequence] input_ids, int64[batch, sequence] attention_mask)
        => (float[batch, 2] logits)
        { rows = Gather(table, input_ids) kept = Cast<to=1>(attention_mask)
          pooled = Einsum<equation="bsw,bs->bw">(rows, kept) logits = MatMul(pooled, head) }""",
        table=normal(64, 32),
        head=normal(32, 2),
    )
    for name, longest in (("t.csv", 5), ("new.csv", 30)):
        write_lines(name, ["review;y", *(f"{line};{len(line) % 2}" for line in sentences(24, longest))])
    data = ("--label", "y", "--batch-size", 4, "--processor", write_tokenizer("tokens", model_max_length=40))
    result = cli(
        "optimize",
        model,
        "--samples",
        "t.csv",
        *data,
        "--max",
        "accuracy_drop=0.1",
        "-p",
        "bf16",
        "-o",
        "best",
        "--json",
    )
    axes = result.json["serves"]["axes"]
    assert {name: (each["min"], each["max"]) for name, each in axes.items()} == {"batch": (1, 4), "sequence": (1, 40)}
    assert "samples alone" not in result.err
    gate = cli(*result.json["gate"].replace("t.csv", "new.csv").split()[1:], "--json").json
    assert gate["precisions"][result.json["chosen"]["precision"]]["metrics"]["accuracy_drop"]["passed"] is True


def test_pictures_are_read_as_a_viewer_shows_them(cli):
    from PIL import Image

    Path("pictures/inner").mkdir(parents=True)
    grey = np.random.default_rng(0).integers(0, 256, (20, 30), np.uint8)
    clean = Image.fromarray(grey).convert("RGB")
    turned = Image.Exif()
    turned[0x0112] = 6
    clean.save("pictures/0.png")
    clean.convert("L").save("pictures/1.PNG")
    clean.convert("RGBA").save("pictures/2.png")
    clean.transpose(Image.Transpose.ROTATE_90).save("pictures/3.png", exif=turned)
    Image.fromarray(grey.astype(np.uint16) * 257).save("pictures/4.png")
    clean.convert("L").convert("P").save("pictures/inner/5.bmp")
    for stray in (".DS_Store", "._0.png", "notes.txt"):
        Path("pictures", stray).write_bytes(b"\0junk")
    model = echo("[batch, 3, 20, 30]", ["pixels"], "float")
    processor = ("--processor", write_image_processor("processor", size={"height": 20, "width": 30}))
    (found,), said = batches(cli, model, "pictures", *processor, output="pixels")
    np.testing.assert_allclose(found, np.broadcast_to(grey / 127.5 - 1, (6, 3, 20, 30)), atol=1e-6)
    assert "were not used: notes.txt\n" in said

    Path("pictures/cut.jpg").write_bytes(Path("pictures/0.png").read_bytes()[:200])
    write_lines("pictures/table.csv", ["path", "0.png", "cut.jpg"])
    refused = cli("check", model, "--samples", "pictures/table.csv", *processor, code=2)
    assert "table.csv:3: cannot read pictures/cut.jpg" in refused.err


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--samples", "t.txt"], "nothing says how t.txt becomes the inputs of model.onnx"),
        (["--samples", "t.txt", "--processor", "empty"], "empty has no tokenizer"),
        (["--samples", "t.txt", "--processor", "./nowhere"], "./nowhere is not a folder"),
        (["--samples", "t.txt", *["--column", "a"] * 3], "--column is given once, or twice"),
        (["--samples", "missing.txt"], "missing.txt does not exist"),
        (["--samples", "model.onnx"], "its name ends in none of .txt, .jsonl, .csv, .tsv"),
        (["--input", "inputs.npz", "--batch-size", 2], "--batch-size goes with --samples that are texts"),
    ],
)
def test_a_wrong_use_is_named(cli, arguments, said):
    write_lines("t.txt", ["cat"])
    inputs(input_ids=np.ones((1, 2), int))
    Path("empty").mkdir()
    assert said in cli("check", echo(), *arguments, code=2).err
