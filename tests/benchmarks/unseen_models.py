"""Six architectures that no pass was written for, in their real sizes, with seeded random weights."""

import numpy as np
import torch
import transformers

from torch_models import Calling, Subject


def of_pictures(config):
    model = transformers.AutoModelForImageClassification.from_config(config)
    pixels = np.random.default_rng(0).standard_normal((32, 3, 224, 224), np.float32)
    module = Calling(model, lambda inner, given: inner(given.to(inner.dtype)).logits)
    return Subject(module, model, {"pixels": pixels}, ["logits"])


def tokens_for(mask, random):
    return {"input_ids": random.integers(3, 30000, mask.shape) * mask, "attention_mask": mask}


def of_texts(config, rows):
    """Rows of 512 positions, of which about a quarter are padding."""

    def call(inner, ids, mask):
        return inner(input_ids=ids, attention_mask=mask, use_cache=False).last_hidden_state

    model = transformers.AutoModel.from_config(config)
    mask = (np.arange(512) < np.linspace(256, 512, rows)[:, None]).astype(np.int64)
    return Subject(Calling(model, call), model, tokens_for(mask, np.random.default_rng(0)), ["hidden"])


def vit(layers=12):
    return of_pictures(transformers.ViTConfig(num_hidden_layers=layers, num_labels=1000))


def convnext(layers=9):
    """Its blocks' scales would start at 1e-6, which would hide their errors."""
    depths = [min(depth, layers) for depth in (3, 3, 9, 3)]
    return of_pictures(transformers.ConvNextConfig(depths=depths, layer_scale_init_value=0.1, num_labels=1000))


def whisper(layers=12):
    config = transformers.WhisperConfig(
        d_model=768, encoder_layers=layers, encoder_attention_heads=12, encoder_ffn_dim=3072, decoder_layers=0
    )
    model = transformers.WhisperModel(config).encoder
    features = np.random.default_rng(0).standard_normal((4, 80, 3000), np.float32)
    module = Calling(model, lambda inner, given: inner(given.to(inner.dtype)).last_hidden_state)
    return Subject(module, model, {"features": features}, ["hidden"])


def roberta(layers=12):
    return of_texts(transformers.RobertaConfig(num_hidden_layers=layers, max_position_embeddings=514), 16)


def gpt2(layers=12):
    return of_texts(transformers.GPT2Config(n_layer=layers), 8)


def qwen3(layers=28):
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
    return of_texts(transformers.Qwen3Config(**sizes, num_hidden_layers=layers), 4)


MODELS = {each.__name__: each for each in (vit, convnext, whisper, roberta, gpt2, qwen3)}


def made(name, *layers):
    torch.manual_seed(0)
    subject = MODELS[name](*layers)
    subject.module.eval()
    return subject


def save_samples(subject, folder, count):
    """Texts are new tokens under the mask's rows in another order. Other inputs are shuffled along the batch."""
    folder.mkdir()
    random = np.random.default_rng(1)
    for at in range(count):
        if "attention_mask" in subject.inputs:
            arrays = tokens_for(random.permutation(subject.inputs["attention_mask"]), random)
        else:
            arrays = {name: random.permuted(array, axis=0) for name, array in subject.inputs.items()}
        np.savez(folder / f"{at}.npz", **arrays)
