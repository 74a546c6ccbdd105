"""The search behind `optimize` and `tune`."""
