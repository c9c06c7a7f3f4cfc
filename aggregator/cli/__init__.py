"""The `aggregator` command. It parses arguments, calls the steps and shows what they return."""

from __future__ import annotations

import gc
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Annotated, Any


@contextmanager
def _importing() -> Iterator[None]:
    """Keeps the garbage collector off what is imported, which lives as long as the process."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


with _importing():
    import typer
    from typer import Option
    from typer.core import TyperGroup
    from typer.main import get_group

    from writer.errors import GatherlessError, InputError
    from writer.format.records import FORMAT_VERSION

_MODULES = ("run", "manage", "analyse", "table", "importing", "check")


class _Commands(TyperGroup):
    """The commands of `_MODULES`, which are imported in turn until the named one is found."""

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        self._load_until(cmd_name)
        return super().get_command(ctx, cmd_name)

    def list_commands(self, ctx: Any) -> list[str]:
        self._load_until(None)
        return super().list_commands(ctx)

    def _load_until(self, name: str | None) -> None:
        for module in (f"aggregator.cli.{one}" for one in _MODULES):
            if name in self.commands:
                return
            if module not in sys.modules:
                with _importing():
                    import_module(module)
            self.commands.update(get_group(sys.modules[module].app).commands)


app = typer.Typer(
    help="Merge what the ranks logged, and compute the metrics. Exit status: 0 all complete, "
    "1 one failed, 2 bad usage, 3 one is unfinished or there is none, 4 a --require is not met.",
    cls=_Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"gatherless {version('gatherless')} (format version {FORMAT_VERSION})")
        raise typer.Exit


@app.callback()
def before_any_command(
    context: typer.Context,
    version: Annotated[
        bool,
        Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    if not set(context.help_option_names) & set(sys.argv):
        from aggregator.cli.display import output_kept_for_results

        context.with_resource(output_kept_for_results())


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a class name in an ASCII locale
    try:
        app()
    except (GatherlessError, OSError) as error:
        from aggregator.cli.display import tell
        from aggregator.cli.exit_status import BAD_USAGE, FAILED

        if isinstance(error, BrokenPipeError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or exiting would flush
        else:
            tell(f"error: {error}")
        sys.exit(BAD_USAGE if isinstance(error, InputError) else FAILED)
