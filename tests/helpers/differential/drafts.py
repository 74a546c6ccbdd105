"""A random network under construction, with data for it at several shapes of one profile."""

import random

import numpy as np

from tensoracle_cli import layers
from tensoracle_cli.network import library
from tensoracle_cli.network.definition import Network
from tensoracle_cli.network.readback import Readback

LOWEST = float(np.finfo(np.float32).min)
MAGNITUDES = (1e-13, 1e-7, 1e-3, 1e3, 1e7, 1e13)


class Draft:
    """An axis is a number, or a name that `shapes` gives a size at each shape."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.network = Network(library.load(library.choose(None, has_gpu=False)))
        self.trt = self.network.trt
        self.weights = {}
        self.model = layers.Model(self.network.for_recipe(), self.weights)
        self.is_static = self.chance(0.35)
        self.has_named_axes = self.chance(0.6)
        self.shapes = []
        self.choices = [f"seed {seed}", "static" if self.is_static else "named" if self.has_named_axes else "unnamed"]
        self.is_ordinary = True  # Its values are of sizes that fp16 holds, so a narrow graph must be near fp32.
        self._makers = {}

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, what, options):
        chosen = self.random.choice(list(options))
        self.choices.append(f"{what}: {chosen}")
        return chosen

    def magnitude(self, what):
        """Mostly 1, and otherwise anything from 1e-13 to 1e13."""
        if self.chance(0.8):
            return 1.0
        self.is_ordinary = False
        return self.pick(what, MAGNITUDES)

    def set_shapes(self, shapes):
        self.shapes = [self.random.choice(shapes)] if self.is_static else shapes

    def normal(self, *shape):
        return self.numbers.normal(size=shape).astype(np.float32)

    def input(self, name, axes, make=None, dtype="float32"):
        """`make` gives its values from its shape."""
        declared = []
        for axis in axes:
            if isinstance(axis, str) and self.is_static:
                declared.append(self.shapes[0][axis])
            elif isinstance(axis, str) and not self.has_named_axes:
                declared.append(-1)
            else:
                declared.append(axis)
        self._makers[name] = (axes, make or (lambda shape: self.normal(*shape)), dtype)
        return self.model.input(name, dtype, declared)

    def linear(self, x, name, width, magnitude=1.0):
        self.weights[f"{name}.weight"] = self.normal(width, x.shape[-1]) * np.float32(magnitude / x.shape[-1] ** 0.5)
        if self.chance(0.5):
            self.weights[f"{name}.bias"] = self.normal(width) * np.float32(magnitude)
        return layers.linear(x, name)

    def unary(self, operation, x):
        layer = self.model.network.add_unary(x.raw, getattr(self.trt.UnaryOperation, operation))
        return layers.Tensor(self.model, layer.get_output(0))

    def binary(self, operation, a, b):
        rank = max(a.ndim, b.ndim)
        a, b = (x[(None,) * (rank - x.ndim)] if x.ndim < rank else x for x in (a, b))
        layer = self.model.network.add_elementwise(a.raw, b.raw, getattr(self.trt.ElementWiseOperation, operation))
        return layers.Tensor(self.model, layer.get_output(0))

    def graph(self):
        self.network.require_quiet_log()
        return Readback(self.network).graph

    def batches(self):
        batches = []
        for sizes in self.shapes:
            batch = {}
            for name, (axes, make, dtype) in self._makers.items():
                batch[name] = np.asarray(make(tuple(sizes.get(axis, axis) for axis in axes)), dtype)
            batches.append(batch)
        return batches
