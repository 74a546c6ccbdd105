"""A network as plain data, its operators, and the precisions that it can be given. No TensorRT is in it."""
