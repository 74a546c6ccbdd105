"""Proofs, on the oracle, that padding a batch or skipping its padding changes no output."""
