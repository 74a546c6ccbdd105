import numpy as np
import tensorrt as trt
from tensoracle_cli import EngineBuild, InputShape, layers, load_weights

def graph(path):
    weights = load_weights(path) if path else {}
    def define(network):
        model = layers.Model(network, weights)
        x = model.input("x", "float32", (-1, 32))
        for index in range(4):
            common = layers.take(x, [0], 1) * np.float32([15] * 32) if index == 2 else 0
            x = layers.linear(x + common, f"fc{index}")
        model.output("y", x)
    return define
