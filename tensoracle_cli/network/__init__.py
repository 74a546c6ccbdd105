"""Everything that touches a TensorRT network object: the library, its log, reading a Graph and writing one."""
