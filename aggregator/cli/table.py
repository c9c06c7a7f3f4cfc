"""The command `table`."""

from __future__ import annotations

import os
from typing import Annotated

import typer
from typer import Option

from aggregator import api
from aggregator.analysis.table import build_table
from aggregator.cli import display, options
from aggregator.cli.exit_status import exit_for
from aggregator.cli.output_file import output_file
from aggregator.files.table_formats import WRITERS, as_grid, footnotes

app = typer.Typer()


@app.command()
def table(
    context: typer.Context,
    directory: options.Directory,
    metrics: Annotated[
        list[str] | None,
        Option("--metrics", "-m", help="The columns, as in gsm8k/exact_match,mmlu/accuracy."),
    ] = None,
    baseline: Annotated[
        str | None, Option(metavar="RUN[:STEP]", help="Test every other row against this one.")
    ] = None,
    output: Annotated[
        str | None, Option("--output", "-o", help="Write a .md, .csv or .tex file.")
    ] = None,
    config: options.Config = None,
    results_in: options.Results = None,
    memory: options.MemoryLimit = None,
) -> None:
    """Show runs and steps by evaluation names, with standard errors and the average."""
    top = options.folder_at(directory, results_in)
    target = None if output is None else output_file(output, [*WRITERS])
    given = options.MetricOptions(context, config=config, memory=memory)
    with display.progress_bar() as bar:
        settings, execution = given.settings(), given.execution(bar)
        results = [r for r in api.run_once(top, settings, execution) if r.state != "superseded"]
        if not results:
            raise exit_for(results, top)
        built = build_table(results, metrics or (), baseline, settings, execution)
    if target:
        text = WRITERS[os.path.splitext(target.name)[1].lower()](built)
        with target.parent.replace(target.name) as stream:
            stream.write(text.encode())
        display.show_line(target.path)
    else:
        header, *rows = as_grid(built)
        display.show_columns(header, rows, piped_header=True)
    for line in built.notes if target else footnotes(built):
        display.tell(line)
    raise exit_for(results, top)
