"""The error tables of `compare`, `check` and `tune`."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from tensoracle_cli.cli.reports.document import TONES, Case, Column, Document, Line, Plot, Table, counted, figure
from tensoracle_cli.comparison.limits import Limit
from tensoracle_cli.comparison.verdict import Verdict
from tensoracle_cli.errors import listing

if TYPE_CHECKING:
    from tensoracle_cli.model.judging import Row
    from tensoracle_cli.workflows.check import Checked
    from tensoracle_cli.workflows.compare import Compared
    from tensoracle_cli.workflows.tune import Tuned

_STATUS = {True: "passed", False: "failed", None: "reported"}
_LIMIT_NAMES = {"atol": "atol", "rtol": "rtol", "max_rel_l2": "rel L2", "min_cosine": "cosine"}
_MOST_PLOTS = 24
_VERDICT = Column("verdict", is_verdict=True)


def _outputs_json(verdicts: Mapping[str, Verdict] | None) -> dict[str, Any] | None:
    if verdicts is None:
        return None
    return {
        name: asdict(verdict.comparison)
        | {
            "passed": verdict.passed,
            "limits": verdict.limit.given(),
            "problems": verdict.problems,
            "would_pass": verdict.would_pass.given(),
        }
        for name, verdict in verdicts.items()
    }


def _limit_cell(limit: Limit) -> list[str]:
    return [f"{_LIMIT_NAMES[name]} {value:.9g}" for name, value in limit.given().items()] or ["none"]


def _cosine(value: float | None) -> str:
    return "-" if value is None else f"{value:.6f}"


def _worst(verdict: Verdict) -> str | None:
    figures = verdict.comparison
    if figures.worst_index is None:
        return None
    pair = [figures.worst_candidate, figures.worst_reference]
    digits = 9 if f"{pair[0]:.9g}" != f"{pair[1]:.9g}" else 17
    ours, theirs = (str(value) if isinstance(value, int) else f"{value:.{digits}g}" for value in pair)
    return f"worst at {list(figures.worst_index)}: candidate {ours}, reference {theirs}"


def _details(label: str, verdict: Verdict) -> Iterator[Line]:
    for problem in verdict.problems:
        yield Line(f"{label}: {problem}", "bad")
    if worst := _worst(verdict):
        yield Line(f"{label}: {worst}")
    if verdict.would_pass:
        flags = " ".join(
            f"--{name.replace('_', '-')} {value:.12g}" for name, value in verdict.would_pass.given().items()
        )
        yield Line(f"{label}: would pass with {flags}")


def _summary(verdict: Verdict) -> str:
    figures = verdict.comparison
    errors = f"max abs {figure(figures.max_absolute_error)}, rel L2 {figure(figures.relative_l2_error)}"
    return "; ".join(filter(None, (f"{errors}, cosine {_cosine(figures.cosine_similarity)}", _worst(verdict))))


def _histogram(title: str, verdict: Verdict) -> Plot:
    points = [("", math.ldexp(1, power), float(count)) for power, count in verdict.histogram.items() if power < 1023]
    return Plot("histogram", f"Errors of {title}", points, "absolute error", "values")


def _conclusion(passed: bool | None, limits_given: bool, basis: str = "") -> Line:
    if passed is None:
        return Line(f"Nothing was judged: {'no limit applies' if limits_given else 'no limit was given'}.", "quiet")
    return Line(f"{_STATUS[passed].capitalize()}{basis}.", TONES[_STATUS[passed]])


def compared_json(compared: "Compared") -> dict[str, Any]:
    return {
        "passed": compared.passed,
        "outputs": _outputs_json(compared.outputs),
        "not_compared": compared.not_compared,
    }


def compared_document(compared: "Compared") -> Document:
    columns = [
        Column("output"),
        *(Column(title, numeric=True) for title in ("max abs", "rel L2", "cosine", "outside")),
        Column("limit"),
        _VERDICT,
    ]
    lines: list[Line] = []
    rows, cases = [], []
    for name, verdict in compared.outputs.items():
        figures, status = verdict.comparison, _STATUS[verdict.passed]
        outside = figures.outside_tolerance_count if figures.mismatch_count is None else figures.mismatch_count
        errors = (
            figure(figures.max_absolute_error),
            figure(figures.relative_l2_error),
            _cosine(figures.cosine_similarity),
        )
        rows.append([name, *errors, "-" if outside is None else f"{outside:,}", _limit_cell(verdict.limit), status])
        lines += _details(name, verdict)
        cases.append(
            Case("compare", name, status, "; ".join(verdict.problems) or "no limit applies", _summary(verdict))
        )
    if compared.not_compared:
        lines.append(Line(f"Not compared, as the reference lacks them: {listing(compared.not_compared)}", "quiet"))
    return Document(
        f"tensoracle compare: {compared.candidate.name} against {compared.reference.name}",
        [Table(columns, rows), *lines, _conclusion(compared.passed, compared.limits_given)],
        [_histogram(name, verdict) for name, verdict in list(compared.outputs.items())[:_MOST_PLOTS]],
        cases,
    )


def _row_json(row: "Row") -> dict[str, Any]:
    return {
        "status": row.status,
        "reason": row.reason,
        "verdict_from": row.basis,
        "predicted": _outputs_json(row.predicted),
        "measured": _outputs_json(row.measured),
        "wrong_engine": any(found.problem for found in row.engine.values()) if row.engine else None,
        "engine": {name: asdict(found) for name, found in row.engine.items()} or None,
        "narrow_share": row.shares.narrow,
        "quantized_share": row.shares.quantized,
        "notes": row.notes,
    }


def checked_json(checked: "Checked") -> dict[str, Any]:
    return {
        "passed": checked.passed,
        "device": checked.device.kind,
        "device_description": checked.device.description,
        "rounding": checked.rounding,
        "precisions": {str(row.precision): _row_json(row) for row in checked.rows},
        "notes": checked.notes,
    }


def _output_status(row: "Row", name: str) -> str:
    return row.status if row.defects or name not in row.judged else _STATUS[row.judged[name].passed]


def _rows_table(rows: list["Row"], on_gpu: bool) -> Table:
    sides = ("predicted", "measured") if on_gpu else ("predicted",)
    # It would not fit 80 columns beside the rest, so the cosine comes only where it is limited.
    cosine = any(verdict.limit.min_cosine is not None for row in rows for verdict in row.judged.values())
    columns = [Column("precision", unbroken=True), Column("output")]
    columns += [Column(title, side, numeric=True) for side in sides for title in ("max abs", "rel L2")]
    columns += [*([Column("cosine", sides[-1], numeric=True)] if cosine else []), Column("limit"), _VERDICT]
    cells: list[list[str | list[str]]] = []
    for row in rows:
        shown = row.measured or row.predicted or {}
        for name, verdict in shown.items():
            found = [(getattr(row, side) or {}).get(name) for side in sides]
            errors = [
                figure(v and getattr(v.comparison, key))
                for v in found
                for key in ("max_absolute_error", "relative_l2_error")
            ]
            errors += [_cosine(found[-1].comparison.cosine_similarity if found[-1] else None)] if cosine else []
            cells.append([str(row.precision), name, *errors, _limit_cell(verdict.limit), _output_status(row, name)])
        if not shown:
            cells.append(
                [
                    str(row.precision),
                    "",
                    *["-"] * (len(columns) - 4),
                    "" if row.skipped or row.error else "baseline",
                    row.status,
                ]
            )
    return Table(columns, cells)


def _row_lines(row: "Row") -> Iterator[Line]:
    if row.skipped:
        yield Line(f"{row.precision}: skipped: {row.skipped}", "quiet")
    if row.error:
        yield Line(f"{row.precision}: not judged: {row.error.message}", "bad")
    yield from (Line(f"{row.precision}: {defect}", "bad") for defect in row.defects)
    for name, verdict in row.judged.items():
        if verdict.problems:
            yield from _details(f"{row.precision} {name}", verdict)
    yield from (Line(f"{row.precision}: {note}") for note in row.notes)
    if row.shares.narrow is not None and row.shares.narrow < 1:
        yield Line(f"{row.precision}: {row.shares.narrow:.1%} of the arithmetic on constant weights is {row.precision}")


def _row_cases(row: "Row", outputs: list[str], device: str) -> Iterator[Case]:
    for name in row.judged or outputs:
        verdict = row.judged.get(name)
        message = "; ".join((*row.defects, *(verdict.problems if verdict else ()))) or row.reason or "no limit applies"
        details = f"{row.basis} on {device}: {_summary(verdict)}" if verdict else ""
        yield Case(str(row.precision), name, _output_status(row, name), message, details)


def _basis(on_gpu: bool) -> str:
    return ", by the measured errors" if on_gpu else ", by the oracle's predictions. Nothing ran on a GPU"


def checked_document(checked: "Checked") -> Document:
    on_gpu, rows = checked.device.kind == "gpu", checked.rows
    against = f"against {checked.reference}" if checked.reference else "against fp32"
    blocks: list[Line | Table] = [
        Line(f"Errors {against}, on {checked.device.description}."),
        _rows_table(rows, on_gpu),
    ]
    blocks += [line for row in rows for line in _row_lines(row)]
    blocks += [
        *(Line(f"Note: {note}.", "quiet") for note in checked.notes),
        Line("Not every precision could be judged.", "bad")
        if checked.error
        else _conclusion(checked.passed, checked.limits_given, _basis(on_gpu)),
    ]
    plots = [
        _histogram(f"{name} at {row.precision}, {row.basis}", verdict)
        for row in rows
        for name, verdict in row.judged.items()
    ]
    cases = [case for row in rows for case in _row_cases(row, checked.outputs, checked.device.description)]
    return Document(f"tensoracle check: {checked.source.name}", blocks, plots[:_MOST_PLOTS], cases)


def tuned_json(tuned: "Tuned") -> dict[str, Any]:
    found = {"passed": tuned.passed, "device": tuned.device.kind, "precision": str(tuned.row.precision)}
    kept = {"kept": tuned.kept, "kept_in": str(tuned.kept_in)}
    return found | {"policy": tuned.policy, "trials": tuned.trials} | kept | _row_json(tuned.row)


def tuned_document(tuned: "Tuned") -> Document:
    on_gpu, row = tuned.device.kind == "gpu", tuned.row
    blocks: list[Line | Table] = [
        Line(f"Errors against fp32, on {tuned.device.description}."),
        _rows_table([row], on_gpu),
        *_row_lines(row),
    ]
    if tuned.kept is None:
        blocks.append(
            Line(f"Nothing meets the limits with any layer left in {row.precision}. No policy was written.", "bad")
        )
        return Document("tensoracle tune", blocks)
    kept = f"{counted(len(tuned.kept), 'layer')} kept in {tuned.kept_in}{':' if tuned.kept else '.'}"
    blocks.append(Line(f"After {counted(tuned.trials, 'trial')}, {kept}"))
    blocks += [Line(f"  {name}") for name in tuned.kept]
    if tuned.policy:
        blocks += [Line(f"Wrote {tuned.policy}."), _conclusion(True, True, _basis(on_gpu))]
    else:
        blocks.append(
            Line(
                "The search's result fails its confirmation, so no policy was written. Tune to a tighter limit.", "bad"
            )
        )
    return Document("tensoracle tune", blocks)
