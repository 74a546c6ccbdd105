"""Attention, however a recipe or an exporter has written it, in a form that TensorRT runs as one kernel."""
