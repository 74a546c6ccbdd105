"""The verbs under `cache`."""

from collections.abc import Callable
from typing import Annotated

from typer import Option

from tensoracle_cli.cli.output import Output
from tensoracle_cli.cli.quantities import BYTES, SECONDS, quantity
from tensoracle_cli.cli.reports.document import Document, Line

DAMAGE_FOUND = 1


def ls(*, out: Output) -> None:
    """List the entries, most recently used first."""
    from tensoracle_cli.cache import maintenance
    from tensoracle_cli.cli.reports import entries

    found = maintenance.listed()
    out.show(entries.listed_json(found), lambda: entries.listed_document(found))


def prune(
    unused_for: Annotated[
        str | None, Option(metavar="AGE", help="Remove entries not used for this long, such as 30d.")
    ] = None,
    max_size: Annotated[
        str | None, Option(metavar="SIZE", help="Remove the least recently used down to this size, such as 20GB.")
    ] = None,
    everything: Annotated[bool, Option("--all", help="Remove every entry.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be removed.")] = False,
    *,
    out: Output,
) -> None:
    """Remove entries. With no option, only debris."""
    from tensoracle_cli.cache import maintenance
    from tensoracle_cli.cli.reports import entries

    age, size = quantity("--unused-for", unused_for, SECONDS), quantity("--max-size", max_size, BYTES)
    pruned = maintenance.prune(unused_for=age, max_bytes=size, everything=everything, dry_run=dry_run)
    out.show(entries.pruned_json(pruned), lambda: entries.pruned_document(pruned))


def verify(*, out: Output) -> int:
    """Hash every plan again. Exits 1 if one is damaged."""
    from tensoracle_cli.cache import maintenance
    from tensoracle_cli.cli.reports import entries

    found = maintenance.verify()
    passed = not any(entry.problem for entry in found)
    out.show({"passed": passed, **entries.listed_json(found)}, lambda: entries.verified_document(found))
    return 0 if passed else DAMAGE_FOUND


def show_folder(*, out: Output) -> None:
    """Print the cache's folder."""
    from tensoracle_cli.cache import layout

    out.show({"dir": layout.root()}, lambda: Document("cache", [Line(str(layout.root()))]))


COMMANDS: dict[str, Callable[..., int | None]] = {"ls": ls, "prune": prune, "verify": verify, "dir": show_folder}
