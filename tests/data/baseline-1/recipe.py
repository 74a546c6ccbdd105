from tensoracle_cli import layers, load_weights


def graph(path):
    def define(network):
        model = layers.Model(network, load_weights(path))
        model.output("y", layers.linear(model.input("x", "float32", (4, 16)), "fc"))

    return define
