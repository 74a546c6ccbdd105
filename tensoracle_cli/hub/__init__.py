"""Hugging Face checkpoints: getting one, what its small files say, and its processor."""
