"""The subcommands. `cryorient.name` imports a job's code only when that job runs."""

from typing import Annotated

from typer import Exit, Option, Typer

import cryorient
from cryorient.cli.commands import (
    cesped,
    classes,
    classes3d,
    data,
    maps,
    poses,
    screening,
    selection,
    solving,
    symmetry,
)

app = Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in (
    solving,
    data,
    selection,
    poses,
    screening,
    cesped,
    maps,
    classes,
    classes3d,
    symmetry,
):
    app.add_typer(module.app)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"cryorient {cryorient.__version__}")
        raise Exit


@app.callback()
def _program(
    _: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Poses, class averages and point groups for single-particle cryo-EM."""
