"""Figures of error, their limits, and verdicts."""
