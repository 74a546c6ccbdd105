"""Old beside new, for `--baseline`."""

from collections.abc import Sequence

from tensoracle_cli.cli.reports.document import Column, Line, Table, figure
from tensoracle_cli.metrics.regression import Change


def changes_table(changes: Sequence[tuple[str, Change]]) -> list[Line | Table]:
    """The table of changes since an earlier result. Each change comes with its precision."""
    columns = [Column("precision", unbroken=True), Column("figure")]
    columns += [
        *(Column(title, numeric=True) for title in ("old", "new", "change")),
        Column("verdict", is_verdict=True),
    ]
    rows = [
        [
            precision,
            " ".join(filter(None, (change.output, change.figure))),
            figure(change.old),
            figure(change.new),
            f"{change.new / change.old - 1:+.1%}" if change.old and change.new is not None else "-",
            "failed" if change.regressed else "passed",
        ]
        for precision, change in changes
    ]
    return [Line("Against the baseline:"), Table(columns, rows)] if rows else []
