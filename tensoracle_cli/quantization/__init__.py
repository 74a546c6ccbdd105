"""Giving a graph a precision: formats, placement, policies, scales, calibration and fitting."""
