import numpy as np
import tensorrt as trt
from tensoracle_cli import EngineBuild, InputShape, layers, load_weights

def graph(path):
    weights = load_weights(path) if path else {}
    def define(network):
        model = layers.Model(network, weights)
        ids = model.input("input_ids", "int32", ("batch", "length"))
        mask = model.input("attention_mask", "int32", ("batch", "length"))
        hidden = layers.linear(layers.relu(layers.linear(layers.embedding(ids, "words"), "up")), "down")
        real = mask.astype("float32")[..., None]
        model.output("embedding", (hidden * real).sum(1) / layers.maximum(real.sum(1), 1.0))
    return define
