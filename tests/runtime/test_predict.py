"""`predict`, as a method and as a command, on the oracle."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import DATA, python, spawn
from helpers.checkpoints import needs_samples, sentences, write_lines, write_tokenizer
from helpers.text_folders import PROMPTS, text_folder
from tensoracle_cli import InputError, load
from tensoracle_cli.evaluation.job_timing import Goal
from tensoracle_cli.search.job_profiles import text_profiles
from tensoracle_cli.tasks.opening import open_processor
from tensoracle_cli.tasks.processor import SizeBounds
from tensoracle_cli.tasks.texts import Texts

pytestmark = needs_samples


@pytest.fixture(scope="module")
def made_once(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home := tmp_path_factory.mktemp("folder"))
        patch.setenv("TENSORACLE_CACHE_DIR", str(home / "cache"))
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        text_folder(spawn, "-p", "fp16", "--sm", 89)
    return home


@pytest.fixture
def model(made_once):
    shutil.copytree(made_once, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("cache"))
    with load("best", device="cpu") as loaded:
        yield loaded


def test_an_answer_is_that_of_the_item_alone_whatever_else_is_in_the_call(model, monkeypatch):
    texts = sentences(70, longest=28, seed=3)
    alone = np.concatenate([model.run(model.prepare([text]))["embedding"] for text in texts])
    model.predictor.window = 16
    for items in (texts, iter(texts), np.array(texts), [[text] for text in texts]):
        np.testing.assert_allclose(model.predict(items), alone, atol=2e-3)
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(model.predict, [texts] * 3)
    assert first.dtype == np.float32 and all(np.array_equal(first, each) for each in others)


def test_odd_items_get_a_result_or_a_clear_error(model):
    width = model.predict([""]).shape[1]
    assert model.predict([]).shape == (0, width)
    with pytest.warns(UserWarning, match="2 of the texts were cut short, to 32"):
        assert model.predict([("a cat " * 200_000, "the dog " * 200_000)] * 2).shape == (2, width)
    model.predictor.window = 4
    for items, said in [
        ("a cat", "a list"),
        (None, "a list"),
        (["a"] * 9 + [5], "item 9"),
        (["a", "\ud800"], "item 1"),
    ]:
        with pytest.raises(InputError, match=said):
            model.predict(items)
    with pytest.raises(InputError, match="no use for confidence"):
        model.predict(["a"], confidence=0.5)


def test_a_prompt_goes_by_its_name(cli, model):
    np.testing.assert_array_equal(model.predict(["cat"], prompt="query"), model.predict([PROMPTS["query"] + "cat"]))
    with pytest.raises(InputError, match="no prompt called 'querry'"):
        model.predict(["cat"], prompt="querry")
    for verb, path in (("predict", "out.npy"), ("run", "out")):
        cli(verb, "best", "--samples", "texts.txt", "--prompt-name", "query", "-o", path)
    np.testing.assert_allclose(np.load("out.npy")[:8], np.load("out/000000.npz")["embedding"], atol=2e-3)


def test_the_command_writes_each_answer_in_order_or_nothing(cli, model, monkeypatch):
    monkeypatch.setattr(Texts, "window", 5)
    texts = sentences(23, seed=5)
    command = ("predict", "best", "--samples", write_lines("more.txt", [*texts[:3], "", *texts[3:]]))
    done = cli(*command, "-o", "out.npy", "--json")
    assert (done.json["items"], done.json["device"]) == (23, "cpu") and "answer 4 is that of more.txt:5" in done.err
    np.testing.assert_allclose(np.load("out.npy"), model.predict(texts), atol=2e-3)
    cli(*command, "-o", "out.jsonl")
    assert list(map(json.loads, Path("out.jsonl").read_text().splitlines())) == np.load("out.npy").tolist()
    write_lines("bad.jsonl", [*map(json.dumps, texts * 50), "{"])
    assert "line 1151" in cli("predict", "best", "--samples", "bad.jsonl", "-o", "out.npy", code=2).err
    assert len(np.load("out.npy")) == 23
    cli(*command, "-o", "out.csv", code=2)
    cli(*command, "-o", "gpu.npy", "--device", "gpu", code=3)
    cli("bench", "best", "--samples", "more.txt", code=3)


def test_a_folder_needs_neither_transformers_nor_pytorch(model):
    script = """
        import sys, tensoracle_cli
        sys.modules["transformers"] = sys.modules["torch"] = sys.modules["sentence_transformers"] = None
        print(len(tensoracle_cli.load("best", device="cpu").predict(["a cat", "a dog"])))
    """
    assert python(script) == "2\n"


def test_a_tokenizer_that_was_changed_on_purpose_is_the_one_used(model):
    before = model.predict(["cat"])
    Path("best/tensoracle-files.json").unlink()
    words = Path("best/processor/vocab.txt")
    words.write_text(words.read_text().replace("cat", "@").replace("dog", "cat").replace("@", "dog"))
    np.testing.assert_array_equal(load("best", device="cpu").predict(["dog"]), before)


def test_recall_is_gated_with_queries_or_without(cli, model):
    gate = ("check", "best", "--samples", "texts.txt", "--min", "recall_agreement=0.9", "--json")
    queries = ("--queries", write_lines("queries.txt", sentences(9, seed=8)))
    for more in ((), queries):
        assert cli(*gate, *more).json["precisions"]["fp16"]["metrics"]["recall_agreement"]["value"] > 0.95
    assert "goes with" in cli(*gate[:4], *queries, code=2).err
    search = (
        "optimize",
        "recipe.py",
        "weights.safetensors",
        *gate[2:],
        *queries,
        "-p",
        "fp16",
        "--sm",
        89,
        "-o",
        "best",
    )
    assert "--queries queries.txt" in cli(*search).json["gate"]
    assert "too few" in cli(*gate[:3], "queries.txt", *gate[4:], code=2).err


@pytest.mark.parametrize("name", ["pictures", "skipping", "step"])
def test_a_released_folder_predicts(name):
    shutil.unpack_archive(DATA / "release-591d46a" / "folders.tar.xz", filter="data")
    with load(f"{name}/best", device="cpu") as model:
        if name == "step":
            prompts = ["the good dog", "a cat", "very bad"]
            assert model.predict(prompts, max_tokens=4) == [model.generate(each, max_tokens=4) for each in prompts]
        elif name == "skipping":
            texts = sentences(30)
            np.testing.assert_allclose(
                model.predict(texts)[:4], model.run(model.prepare(texts[:4]))["embedding"], atol=2e-3
            )
        else:
            from PIL import Image

            path = Path(name, "pictures/0.png")
            picture = Image.open(path).convert("RGB")
            first, *others = model.predict([path, path.read_bytes(), picture, np.asarray(picture)] * 10)
            assert len(others) == 39 and all(str(each.keys()) == str(first.keys()) for each in others)
            key = "score" if "score" in first else next(iter(first))
            np.testing.assert_allclose([each[key] for each in others], [first[key]] * 39, atol=2e-3)


@given(
    st.lists(
        st.text(st.sampled_from("abs  .,É\t\n\xa0\u0301日#") | st.characters(codec="utf-8")), min_size=1, max_size=40
    )
)
def test_remembered_words_give_the_librarys_own_tokens(bert_tokenizer, texts):
    texts = [*texts, " ".join(texts), "the [SEP] cats  [MASK]s"]
    processor, library = bert_tokenizer
    (encoded,) = processor.encode(texts, str)
    np.testing.assert_array_equal(
        encoded.arrays["input_ids"], library(texts, padding=True, truncation=True)["input_ids"]
    )


@given(st.integers(1, 900), st.integers(1, 900))
def test_a_long_pair_is_cut_as_the_library_cuts_it(bert_tokenizer, first, second):
    processor, library = bert_tokenizer
    pair = ("a cat " * first, "dogs " * second)
    if min(first, second) > 150:  # The library itself would take seconds.
        pair = (pair[0][: 6 * (50 + first % 30)], pair[1][: 5 * (50 + second % 30)])
    (encoded,) = processor.encode([pair], str)
    assert encoded.arrays["input_ids"][0].tolist() == library(*pair, truncation=True)["input_ids"]


@pytest.fixture(scope="module")
def bert_tokenizer(tmp_path_factory):
    import transformers

    folder = write_tokenizer(tmp_path_factory.mktemp("tokenizer"), model_max_length=24)
    inputs = dict.fromkeys(("input_ids", "attention_mask"), (SizeBounds(), SizeBounds()))
    return open_processor(folder, inputs), transformers.AutoTokenizer.from_pretrained(folder)


@given(
    st.lists(st.integers(1, 512), min_size=1),
    st.integers(8, 512),
    st.sampled_from([2048, 16384]),
    st.sampled_from(list(Goal)[:2]),
)
def test_the_profiles_take_one_text_and_eight_of_any_length(lengths, longest, tokens, goal):
    profiles = text_profiles([min(each, longest) for each in lengths], longest, tokens, goal)
    assert profiles[0][0] == 1 and len(profiles) <= 11
    assert max(length for _, length in profiles) == profiles[-1][1] == longest and profiles[-1][0] >= 8


def test_profiles_do_not_multiply_and_stand_beside_an_axis(cli):
    cli("example", "bert", ".")

    def profiles(*flags):
        found = cli("inspect", "recipe.py", "weights.safetensors", *flags, "--json").json["profiles"]
        return [str(each["input_ids"]) for each in found]

    two = ("--profile", "batch=1,length=64", "--profile", "length=8,batch=32")
    assert len(profiles(*two)) == 2 and len(profiles(*two, "--axis", "batch=4", "--axis", "length=4,5")) == 4
    assert len(profiles("--profile", "batch=1", "--profile", "batch=2", "--axis", "length=4,5")) == 4
    for wrong in ("batch", "batch=1,batch=2", "rows=4", "batch=x"):
        cli("build", "recipe.py", "weights.safetensors", "--profile", wrong, code=2)


@pytest.mark.parametrize(("usual", "alone"), [(180, 256), (60, 64)])
def test_the_profile_for_one_text_takes_any_text_where_that_costs_little(usual, alone):
    assert text_profiles([usual] * 99 + [256], 256, 16384, Goal.THROUGHPUT)[0] == (1, alone)
