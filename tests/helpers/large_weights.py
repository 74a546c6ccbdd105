"""A model whose weights stay in their file."""

BODY = 'model.output("y", layers.linear(model.input("x", "float32", (4, 256)), "fc"))'
