from tensoracle_cli import layers


def graph(path):
    def define(network):
        model = layers.Model(network)
        model.output("y", model.input("x", "float32", (2, 16)) * 2)

    return define
