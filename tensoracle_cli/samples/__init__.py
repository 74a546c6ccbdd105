"""The data that a model is run on."""
