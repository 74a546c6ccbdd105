"""A recipe for the benchmarks: six encoder layers at 8 x 128 x 384."""

from tensoracle_cli import layers, load_weights


def graph(path):
    weights = load_weights(path)

    def define(network):
        model = layers.Model(network, weights)
        x = model.input("x", "float32", (8, 128, 384))
        for index in range(6):
            query, key, value = (
                layers.linear(x, f"{index}.{name}").reshape(8, 128, 12, 32).transpose(0, 2, 1, 3)
                for name in ("query", "key", "value")
            )
            mixed = layers.softmax(query @ key.transpose(0, 1, 3, 2) * 32**-0.5) @ value
            x += layers.linear(mixed.transpose(0, 2, 1, 3).reshape(8, 128, 384), f"{index}.mix")
            x = layers.layer_norm(x, f"{index}.first")
            x += layers.linear(layers.gelu(layers.linear(x, f"{index}.up")), f"{index}.down")
            x = layers.layer_norm(x, f"{index}.second")
        model.output("y", x)

    return define
