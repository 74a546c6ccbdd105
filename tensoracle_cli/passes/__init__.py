"""Functions from a Graph to a Graph, with no TensorRT in them. `pipeline.py` lists them in order."""
