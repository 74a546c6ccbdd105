"""The user's own metric: `--metric FILE.py:FUNCTION`. Its figure is the mean over the samples."""

import math
import runpy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tensoracle_cli.errors import InputError, raised_in, suggest
from tensoracle_cli.files import require_file, stdout_to_stderr
from tensoracle_cli.metrics.task_metrics.metric import Arrays, Sums, TaskMetric


def load_function(text: str) -> TaskMetric:
    file, _, name = text.rpartition(":")
    if not file or not name.isidentifier():
        raise InputError(f"--metric takes FILE.py:FUNCTION, not {text!r}")
    path = Path(file).absolute()
    require_file(Path(file))
    search_path = sys.path
    sys.path = [str(path.parent), *search_path]  # So that it can import the files beside it.
    try:
        with stdout_to_stderr():
            names = runpy.run_path(str(path))
    except (Exception, SystemExit) as error:
        raise raised_in(path, path.name, error) from error
    finally:
        sys.path = search_path
    if not callable(names.get(name)):
        functions = [each for each, value in names.items() if callable(value) and not each.startswith("__")]
        raise InputError(f"{file} defines no function {name!r}", hint=suggest(name, functions, "functions"))
    return TaskMetric(name=name, sums=partial(_sums, path, name, names[name]))


def _sums(
    path: Path, name: str, function: Callable[..., Any], candidate: Arrays, reference: Arrays, sample: Arrays
) -> Sums:
    # It gets copies, as it may change them, and other figures are taken from the same arrays.
    copies = [{key: array.copy() for key, array in each.items()} for each in (candidate, reference, sample)]
    try:
        with stdout_to_stderr():
            value = function(*copies)
    except (Exception, SystemExit) as error:
        if not all(np.isfinite(array).all() for array in candidate.values()):
            return Sums(math.nan, 1)  # The candidate is at fault, and not the function.
        raise raised_in(path, f"the metric {name}", error) from error
    if isinstance(value, str | bytes) or not hasattr(value, "__float__") or np.size(value) != 1:
        raise InputError(f"the metric {name} must return one number, not {value!r:.60}")
    return Sums(float(value.item() if isinstance(value, np.ndarray) else value), 1)
