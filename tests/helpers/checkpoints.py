"""Tiny transformers checkpoints with random weights, and processors for them."""

import importlib.util
import json
import string
from pathlib import Path

import numpy as np
import pytest


def needs(extra, *modules):
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"the extra [{extra}] is not installed")


needs_samples = needs("samples", "transformers", "PIL")
needs_hub = needs("hub", "transformers", "PIL", "torch", "onnxscript")

WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "tree", "good", "bad", "is", "very", "not"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *string.ascii_lowercase, *',.;"', "##s"]

_LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
_TEXT = {**_LAYERS, "vocab_size": 96, "max_position_embeddings": 48}
_CAUSAL = {**_TEXT, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
_PATCHES = {**_LAYERS, "image_size": 32, "patch_size": 8}
_TWO_STACKS = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
_TWO_STACKS |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
_WAVES = {**_LAYERS, "vocab_size": 12, "conv_dim": [16, 16, 16], "conv_stride": [5, 8, 8], "conv_kernel": [10, 8, 8]}
_WAVES |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}

# Each class of transformers -> the settings that make it tiny.
ARCHITECTURES = {
    "BertForSequenceClassification": {**_TEXT, "id2label": {0: "NEGATIVE", 1: "POSITIVE", 2: "NEUTRAL"}},
    "BertModel": _TEXT,
    "RobertaForTokenClassification": {**_TEXT, "num_labels": 5, "type_vocab_size": 1},
    "DistilBertForQuestionAnswering": {**_TEXT, "hidden_dim": 64},
    "MPNetModel": _TEXT,
    "AlbertForSequenceClassification": {**_TEXT, "embedding_size": 16},
    "ElectraForTokenClassification": {**_TEXT, "embedding_size": 16},
    "DebertaV2ForSequenceClassification": {
        **_TEXT,
        "relative_attention": True,
        "position_buckets": 16,
        "pos_att_type": ["p2c", "c2p"],
        "pooler_hidden_size": 32,
    },
    "ModernBertForSequenceClassification": {
        **_TEXT,
        **_TOKEN_IDS,
        "cls_token_id": 1,
        "sep_token_id": 2,
        "local_attention": 8,
    },
    "GPT2LMHeadModel": {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 96, "n_positions": 48},
    "LlamaForCausalLM": _CAUSAL,
    "Qwen3ForCausalLM": _CAUSAL,
    "MistralForCausalLM": {**_CAUSAL, "sliding_window": 16},
    "Gemma2ForCausalLM": {**_CAUSAL, "sliding_window": 16},
    "GPTNeoXForCausalLM": _TEXT,
    "OPTForCausalLM": {**_TEXT, "ffn_dim": 64, "word_embed_proj_dim": 32},
    "T5ForConditionalGeneration": {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "vocab_size": 96},
    "BartForConditionalGeneration": {**_TWO_STACKS, "vocab_size": 96, "max_position_embeddings": 48},
    "BartForSequenceClassification": {**_TWO_STACKS, "vocab_size": 96, "max_position_embeddings": 48},
    "ViTForImageClassification": _PATCHES,
    "Dinov2Model": _PATCHES,
    "SwinForImageClassification": {
        "image_size": 32,
        "embed_dim": 16,
        "depths": [2, 2],
        "num_heads": [2, 4],
        "window_size": 4,
    },
    "ConvNextForImageClassification": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "image_size": 32},
    "ResNetForImageClassification": _RESNET,
    "MobileNetV2ForImageClassification": {"image_size": 32, "depth_multiplier": 0.25, "initializer_range": 0.3},
    "SegformerForSemanticSegmentation": {
        "num_encoder_blocks": 2,
        "depths": [1, 1],
        "sr_ratios": [2, 1],
        "hidden_sizes": [8, 16],
        "patch_sizes": [7, 3],
        "strides": [4, 2],
        "num_attention_heads": [1, 2],
        "mlp_ratios": [2, 2],
        "decoder_hidden_size": 16,
        "image_size": 64,
    },
    "DetrForObjectDetection": {
        **_TWO_STACKS,
        "num_queries": 6,
        "backbone_config": {"model_type": "resnet", **_RESNET, "depths": [1] * 4, "hidden_sizes": [8] * 4},
    },
    "YolosForObjectDetection": {**_PATCHES, "image_size": [32, 48], "num_detection_tokens": 4},
    "Wav2Vec2ForCTC": _WAVES,
    "HubertForCTC": {**_WAVES, "feat_extract_norm": "layer", "do_stable_layer_norm": True},
    "WhisperForConditionalGeneration": {
        **_TWO_STACKS,
        **_TOKEN_IDS,
        "vocab_size": 96,
        "num_mel_bins": 8,
        "max_source_positions": 20,
    },
}


def write_checkpoint(folder, architecture, seed=0, **settings):
    """Returns the model. Its weights are large enough for every layer to matter."""
    import torch
    import transformers

    kind = getattr(transformers, architecture)
    torch.manual_seed(seed)
    model = kind(kind.config_class(**ARCHITECTURES.get(architecture, _TEXT) | settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.5 * max(parameter[0].numel(), 25) ** -0.5
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    if architecture.startswith("Detr"):
        write_image_processor(folder, "DetrImageProcessor", size={"shortest_edge": 64, "longest_edge": 256})
    return model


def write_tokenizer(folder, **settings):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    Path(folder, "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertTokenizer", **settings}))
    return folder


def write_image_processor(folder, kind="ViTImageProcessor", **settings):
    Path(folder).mkdir(exist_ok=True)
    settings = {"image_processor_type": kind, "size": {"height": 32, "width": 32}, **settings}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def sentences(count, longest=12, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS, random.integers(2, longest + 1))) for _ in range(count)]


def write_lines(path, lines):
    Path(path).write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return path
