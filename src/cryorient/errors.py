"""The one exception that bad input raises, and how its message names an option.

Messages are written with the command's flags. A Python caller reads the arguments instead.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_NAMED_ALIKE = """
    amplitude-contrast batch-size box classes contrast crop degree device devices encoder epochs
    first learning-rate mask method neighbours nodes passthrough precision preset reference root
    scheduler seed site snr symmetry threads top watch workers
"""
# Each flag that a message may name, and what stands for it in Python.
ARGUMENTS = {f"--{name}": f"{name.replace('-', '_')}=" for name in _NAMED_ALIKE.split()} | {
    "--cs": "cs_mm=",
    "--diameter": "diameter_angstrom=",
    "--flip": "flip=True",
    "--force-symmetry": "force_symmetry=True",
    "--halves": "halves=True",
    "--idle": "idle_seconds=",
    "--junk": "junk_share=",
    "--ligand": "ligand_atoms=",
    "--no-pretrained": "pretrained=False",
    "--overwrite": "overwrite=True",
    "--particles": "particles_per_half=",
    "--pixel-size": "pixel_size_angstrom=",
    "--pretrained": "pretrained=True",
    "--range": "range_degrees=",
    "--settle": "settle_seconds=",
    "--shift": "shift_sd_angstrom=",
    "--type": "prediction_type=",
    "--voltage": "voltage_kv=",
}

# What may hold a user's own text comes first, and is passed over.
_PARTS = re.compile(
    r"""
      ^.*?:\  | (?<=:\ )[^;:]*:\                  # the files that a message is about
    | (?<!\w)(?P<quote>['"`]).*?(?P=quote)(?!\w)  # a quoted value or command
    | /(?:(?![,;]\ ).)*                           # the rest of a path
    | (?<![^\s(])(?P<flag>--[a-z]+(?:-[a-z]+)*)
      (?=$|[\s,;)]|\.(?:\ |$))
      (?![^,;/]*\w\.[a-zA-Z])                     # unless a file's suffix follows
      (?:\ (?:
          (?P<number>\d+(?:\.\d+)?)
        | (?P<word>auto|bright|dark|cpu|cuda|likelihood|image2sphere|(?:fp|bf)\d+|[A-Z]\w*)
        | (?P<path>/[^\s,;]*)(?=$|[,;])
      )(?![\w/]))?
    """,
    re.VERBOSE | re.DOTALL,
)

_keeps_flags: ContextVar[bool] = ContextVar("keeps_flags", default=False)


class InputError(ValueError):
    """An input or option that cannot be used. The message is one line: the file, then the cause."""

    def __str__(self) -> str:
        message = super().__str__()
        return message if _keeps_flags.get() else _PARTS.sub(_as_argument, message)


@contextmanager
def naming_flags() -> Iterator[None]:
    """In this block, errors name the command's flags."""
    token = _keeps_flags.set(True)
    try:
        yield
    finally:
        _keeps_flags.reset(token)


def _as_argument(part: re.Match[str]) -> str:
    if (argument := ARGUMENTS.get(part["flag"])) is None:
        return part[0]
    if not argument.endswith("="):
        return argument + part[0].removeprefix(part["flag"])
    text = part["word"] or part["path"]
    return argument + (f'"{text}"' if text else part["number"] or "")
