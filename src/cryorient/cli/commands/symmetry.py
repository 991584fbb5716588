"""`abinitio` and `symmetry`."""

from typer import Typer

app = Typer()
