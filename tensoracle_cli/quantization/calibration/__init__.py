"""What is learnt from data: the ranges of activations, and the layers to keep wide."""
