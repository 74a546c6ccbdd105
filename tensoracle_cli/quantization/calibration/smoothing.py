"""Moving the size of an activation's outlying channels into the weights: SmoothQuant (Xiao and others, 2022)."""

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.ir.rounding import round_to

EXPONENTS = (0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)  # How much of it moves.
_FLOOR_PERCENTILE = 90
_SMALLEST = 2.0**-12


def factors_for(input_peaks: Array, weight_peaks: Array, exponent: float) -> Array:
    """What multiplies each input channel. None is above 1, so nothing can overflow, and any float holds them.

    A channel that was quiet in calibration may fire on other data, so each counts as at least as loud as most.
    """
    loudness = np.maximum(input_peaks, np.percentile(input_peaks, _FLOOR_PERCENTILE), dtype=np.float64)
    loudness, strength = (np.maximum(each / (each.max() or 1), _SMALLEST) for each in (loudness, weight_peaks))
    factors = strength ** (1 - exponent) / loudness**exponent
    return round_to((factors / factors.max()).clip(_SMALLEST).astype(np.float32), "bfloat16")
