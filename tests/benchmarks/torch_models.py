"""Models in PyTorch, with seeded random weights: their checkpoints, their exports, and torch.compile."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch


class Subject(NamedTuple):
    module: torch.nn.Module  # Takes the recipe's inputs, and gives its outputs.
    inner: torch.nn.Module  # What the checkpoint is of.
    inputs: dict[str, np.ndarray]
    outputs: list[str]


class Calling(torch.nn.Module):
    def __init__(self, inner, call: Callable):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, *inputs):
        return self.call(self.inner, *inputs)


def bert(layers=12):
    from transformers import BertConfig, BertModel

    def call(model, ids, mask):
        hidden = model(input_ids=ids, attention_mask=mask).last_hidden_state
        return hidden, torch.nn.functional.normalize((hidden * mask[..., None]).sum(1), dim=-1)

    model, random = BertModel(BertConfig(num_hidden_layers=layers), add_pooling_layer=False), np.random.default_rng(0)
    mask = (np.arange(128) < random.integers(64, 129, (32, 1))).astype(np.int64)
    inputs = {"input_ids": random.integers(1, 30000, mask.shape) * mask, "attention_mask": mask}
    return Subject(Calling(model, call), model, inputs, ["last_hidden_state", "pooled"])


def llama(width, inner, layers, tokens):
    from transformers import LlamaConfig, LlamaForCausalLM

    def call(model, ids):
        return model(input_ids=ids, use_cache=False, logits_to_keep=1).logits[:, 0]

    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": 4096}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8))
    inputs = {"input_ids": np.random.default_rng(0).integers(0, 4096, (1, tokens))}
    return Subject(Calling(model, call), model, inputs, ["next_token_logits"])


def loud_llama():
    """One channel in 64 of each matmul's input is loud and has small weights, as in a trained model."""
    subject = llama(2048, 8192, 4, 1024)
    with torch.no_grad():
        for layer in subject.inner.model.layers:
            attention, mlp = layer.self_attn, layer.mlp
            for maker, readers in (
                (layer.input_layernorm, (attention.q_proj, attention.k_proj, attention.v_proj)),
                (attention.v_proj, (attention.o_proj,)),
                (layer.post_attention_layernorm, (mlp.gate_proj, mlp.up_proj)),
                (mlp.up_proj, (mlp.down_proj,)),
            ):
                maker.weight[::64] *= 16
                for reader in readers:
                    reader.weight[:, ::64] /= 16
    return subject


def resnet():
    import timm

    model = timm.create_model("resnet50", zero_init_last=False)  # A compiler could fold away what starts at zero.
    pixels = np.random.default_rng(0).standard_normal((32, 3, 224, 224), np.float32)
    for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
    with torch.no_grad():
        model(torch.from_numpy(pixels[:4]))  # Gives the batch norms real statistics.
    return Subject(model, model, {"pixels": pixels}, ["logits"])


def made(name):
    torch.manual_seed(0)
    subject = {
        "bert": bert,
        "llama2048": lambda: llama(2048, 8192, 4, 1024),
        "llama4096": lambda: llama(4096, 14336, 2, 2048),
        "token": lambda: llama(4096, 14336, 2, 1),
        "loud": loud_llama,
        "resnet": resnet,
    }[name]()
    subject.module.eval()
    return subject


def save_checkpoint(subject, folder: Path):
    from safetensors.torch import save_file

    if hasattr(subject.inner, "config"):
        subject.inner.config.to_json_file(folder / "config.json", use_diff=False)
    save_file(subject.inner.state_dict(), folder / "model.safetensors")
    np.savez(folder / "inputs.npz", **subject.inputs)


def save_samples(subject, folder: Path, count):
    """The inputs, each shuffled along its last axis."""
    folder.mkdir()
    random = np.random.default_rng(1)
    for at in range(count):
        np.savez(folder / f"{at}.npz", **{k: random.permuted(v, axis=-1) for k, v in subject.inputs.items()})


def export(subject, path: Path):
    given = tuple(map(torch.from_numpy, subject.inputs.values()))
    with torch.no_grad():
        torch.onnx.export(
            subject.module, given, path, input_names=list(subject.inputs), output_names=subject.outputs, verbose=False
        )


def compiled(subject):
    """torch.compile's fp16, captured in one CUDA graph. Returns a function that times it, in milliseconds."""
    torch.backends.cudnn.benchmark = True
    given = [torch.from_numpy(array).cuda() for array in subject.inputs.values()]
    module = subject.module.to("cuda", torch.float16)
    if given[0].ndim == 4:
        module = module.to(memory_format=torch.channels_last)
        given = [given[0].to(torch.float16, memory_format=torch.channels_last)]
    module, graph, stream = torch.compile(module), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.no_grad(), torch.cuda.stream(stream):
        for _ in range(3):
            module(*given)
        stream.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            outputs = module(*given)

    def milliseconds(count):
        times, (start, end) = [], (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(count):
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
        return statistics.median(times)

    milliseconds.alive = given, outputs, module  # The graph uses their memory.
    return milliseconds
