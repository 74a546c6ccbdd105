import numpy as np
import tensorrt as trt
from tensoracle_cli import EngineBuild, InputShape, layers, load_weights

def graph(path):
    weights = load_weights(path) if path else {}
    def define(network):
        model = layers.Model(network, weights)
        model.output("y", layers.linear(model.input("x", "float32", (-1, 64)), "fc"))
    return define
