"""The table of row metrics. `--help` reads it, so a metric's file imports NumPy only inside its functions."""

from tensoracle_cli.metrics.row_metrics import kl, row_cosine, top1

ROW_METRICS = (
    top1.METRIC,
    kl.METRIC,
    row_cosine.METRIC,
)
