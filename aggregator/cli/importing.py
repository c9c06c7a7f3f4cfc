"""The command `import`."""

from __future__ import annotations

import shlex
import signal
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from aggregator.cli import display
from writer.errors import InputError
from writer.format import paths
from writer.format.column_types import describe
from writer.format.tasks import DeclaredTask, check_declared
from writer.storage.folder import Folder

app = typer.Typer()


@app.command("import")
def import_command(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="JSONL, CSV or Parquet.")],
    into: Annotated[str, Option(metavar="ROOT", help="A directory or a bucket, as for a Writer.")],
    ids: Annotated[
        list[str],
        Option("--id", metavar="COLUMN", help="What names a sample. Repeat it for a tuple id."),
    ],
    size: Annotated[
        int | None, Option(min=0, metavar="N", help="The number of distinct ids to insist on.")
    ] = None,
    name: Annotated[str, Option(help="The evaluation's name.")] = "eval",
    step: Annotated[int, Option(metavar="N", help="The evaluation's step.")] = 0,
    task: Annotated[
        list[str] | None,
        Option("--task", metavar="TASK", help="The task, or HEAD=TASK. By default, the columns'."),
    ] = None,
    rename: Annotated[
        list[str] | None,
        Option(metavar="OLD=NEW", help="OLD may be a path, as choices/0/text. OLD= leaves it out."),
    ] = None,
    repeats: Annotated[
        Literal["first", "last"] | None,
        Option(help="Which to keep, of records with one id that differ."),
    ] = None,
    query: Annotated[
        str | None,
        Option(metavar="SQL", help="Import this query's rows. Each file is a table, by its stem."),
    ] = None,
) -> None:
    """Make an evaluation from files of predictions that something else wrote."""
    from aggregator.files.importing import import_files
    from aggregator.files.importing.naming import Naming

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the shards are removed
    made = import_files(
        files,
        _step_folder(into, name, step),
        Naming(ids, rename or []),
        size=size,
        task=_declared_task(task or []),
        keep=repeats,
        query=query,
    )
    columns = (f"{column} {describe(kind)}" for column, kind in made.layout.columns.items())
    tasks = (f"{head}={one}" if head else one for head, one in made.layout.tasks.items())
    for note in made.notes:
        display.tell(f"warning: {note}")
    display.show_line(
        f"Imported {made.samples:,} samples from {made.records:,} records to {made.attempt.path}",
        f"  columns: {', '.join(columns).replace(' [B]', '') or 'none'}",
        f"  task: {', '.join(tasks) or 'none. Name the columns pred and target with --rename.'}",
        f"Score it with: aggregator run {shlex.quote(into)}",
    )


def _step_folder(root: str, name: str, step: int) -> Folder:
    folder = paths.to_folder_name(name)
    if not root or Path(root).is_file():
        raise InputError(f"--into must be a directory or a bucket, but is {root!r}.")
    if not (name.isprintable() and 0 < len(folder.encode()) <= 255):
        raise InputError(f"--name must be printable and have 1 to 255 bytes, but is {name!r}.")
    if not -(2**63) <= step < 2**63:
        raise InputError(f"--step must fit 64 bits, but is {step}.")
    return Folder.at(root) / folder / str(step)


def _declared_task(given: list[str]) -> DeclaredTask:
    by_head = {head: task for head, _, task in (text.rpartition("=") for text in given)}
    if len(by_head) < len(given):
        raise InputError("--task is given twice for one head. Write HEAD=TASK for each head.")
    task = by_head[""] if [*by_head] == [""] else by_head or None
    check_declared(task)
    return task
