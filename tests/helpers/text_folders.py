"""Small folders of `optimize`'s that take texts. They come from the example BERT, so they need no PyTorch."""

import json
from pathlib import Path

from helpers.checkpoints import sentences, write_lines, write_tokenizer
from tensoracle_cli.workflows.example import example

PROMPTS = {"query": "is a ", "document": ""}


def write_text_model(count=48):
    """Returns the arguments that name the model and its samples."""
    example("bert", Path())
    write_tokenizer(".", model_max_length=32)
    Path("config_sentence_transformers.json").write_text(json.dumps({"prompts": PROMPTS}))
    return "recipe.py", "weights.safetensors", "--samples", write_lines("texts.txt", sentences(count, longest=20))


def optimize_texts(cli, *options):
    """Writes `best`, and returns what `optimize` printed."""
    return cli("optimize", *write_text_model(), "--min-row-cosine", 0.99, "-o", "best", *options)


def text_folder(cli, *options):
    """Writes `best`, and returns `optimize`'s result."""
    return optimize_texts(cli, "--json", *options).json
