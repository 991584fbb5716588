"""STAR files as Arrow tables of text, so that what is read is written back unchanged."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cryorient.arrays import Array
from cryorient.compute.memory import require_memory
from cryorient.compute.threads import parallel_map, pieces
from cryorient.errors import InputError

CHARACTERS_PER_READ = 1 << 21
ROWS_PER_PIECE = 5000
BYTES_PER_CHARACTER = 3

# A quote closes only before white space, and # starts a comment only at the start of a value.
_VALUE = re.compile(r"""(["'])(.*?)\1(?=\s|$)|#.*|(\S+)""", re.ASCII)
_NEEDS_QUOTES = r"""(?i)^$|\s|^["'#_;]|^(data|loop)_"""


@dataclass(frozen=True)
class Block:
    """One `data_` block. Without `loop_`, its label-value pairs are a table of one row."""

    name: str
    table: pa.Table
    is_loop: bool = True


def read_star(path: Path) -> tuple[list[Block], list[str]]:
    """The file's blocks, with labels lacking their `_`, and the comments above the first block."""
    lines = _read_lines(path)
    header = r"(?i)^data_\S*(\s+#.*)?$"
    starts = np.flatnonzero(pc.match_substring_regex(lines, header)).tolist() if len(lines) else []
    if not starts:
        raise InputError(f"{path}: is not a STAR file: it has no data_ block")
    is_comment = np.asarray(pc.starts_with(lines, "#"))
    has_content = ~is_comment & (np.asarray(pc.binary_length(lines)) > 0)
    # A title row, as a spreadsheet adds, is skipped. A label there means that a data_ was lost.
    preamble = lines[: starts[0]].to_pylist()
    for number, line in enumerate(preamble, 1):
        if line.lower().startswith(("_", "loop_")):
            raise InputError(f"{path}, line {number}: a table starts before the first data_")
    blocks = [
        _read_block(path, lines, start + np.flatnonzero(has_content[start:stop]))
        for start, stop in pairwise([*starts, len(lines)])
    ]
    return blocks, [line[1:].strip() for line in preamble if line.startswith("#")]


def _read_lines(path: Path) -> pa.ChunkedArray:
    require_memory(
        BYTES_PER_CHARACTER * path.stat().st_size, f"{path}: reading it", "split the file"
    )

    def split(text: str) -> pa.Array:
        lines = pc.split_pattern(pa.array([text.removesuffix("\n")]), "\n").flatten()
        return pc.ascii_trim_whitespace(lines)

    try:
        with path.open(encoding="utf-8-sig") as file:
            whole_lines = iter(lambda: file.read(CHARACTERS_PER_READ) + file.readline(), "")
            chunks = parallel_map(split, whole_lines)
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: is not a STAR file in UTF-8 text ({error.reason})") from error
    return pa.chunked_array(chunks, pa.string())


def _read_block(path: Path, lines: pa.ChunkedArray, numbers: Array) -> Block:
    """Parse the lines with these 0-based numbers: a block, less its blank and comment lines."""

    def split(position: int) -> list[str]:
        return _split_line(path, lines[numbers[position]].as_py(), numbers[position])

    name = split(0)[0][len("data_") :]
    is_loop = len(numbers) > 1 and split(1)[0].lower() == "loop_"
    labels: dict[str, str] = {}
    values = []
    position = 1 + is_loop
    while position < len(numbers):
        label, *rest = split(position)
        if is_loop and labels and (rest or not label.startswith("_")):
            break
        where = f"{path}, line {numbers[position] + 1}"
        if not re.fullmatch(r"_\S+", label) or len(rest) != (0 if is_loop else 1):
            raise InputError(f"{where}: expected a _label{'' if is_loop else ' and one value'}")
        if label.lower() in labels:
            raise InputError(f"{where}: the label {label} is repeated")
        labels[label.lower()] = label[1:]
        values.append(rest)
        position += 1
    if is_loop:
        rows = numbers[position:]
        parts = parallel_map(
            lambda piece: _split_rows(path, lines, rows[piece], len(labels)),
            pieces(len(rows), ROWS_PER_PIECE),
        )
        values = [
            pa.chunked_array([part[column] for part in parts], pa.string())
            for column in range(len(labels))
        ]
    return Block(name, pa.table(dict(zip(labels.values(), values, strict=True))), is_loop)


def _split_line(path: Path, line: str, number: int) -> list[str]:
    matches = [match for match in _VALUE.finditer(line) if match.lastindex]
    if any(match[3] and match[3][0] in "\"'" for match in matches):
        raise InputError(f"{path}, line {number + 1}: a quote is never closed")
    return [match[3] or match[2] for match in matches]


def _split_rows(path: Path, lines: pa.ChunkedArray, numbers: Array, width: int) -> list[pa.Array]:
    rows = lines[numbers[0] : numbers[-1] + 1].combine_chunks()
    if len(rows) > len(numbers):
        rows = rows.take(numbers - numbers[0])
    text = rows.buffers()[2].to_pybytes()
    if any(mark in text for mark in (b'"', b"'", b"#")):
        split = map(partial(_split_line, path), rows.to_pylist(), numbers)
        fields = pa.array(split, pa.list_(pa.string()))
    else:
        fields = pc.ascii_split_whitespace(rows)
    counts = np.asarray(pc.list_value_length(fields))
    if (counts != width).any():
        wrong = np.argmax(counts != width)
        cut = "; is the file cut short?" if numbers[wrong] + 1 == len(lines) else ""
        raise InputError(
            f"{path}, line {numbers[wrong] + 1}: {counts[wrong]} values for {width} labels{cut}"
        )
    values = fields.flatten()
    return [values.take(np.arange(column, len(values), width)) for column in range(width)]


def write_star(path: Path, blocks: Sequence[Block], comments: Sequence[str] = ()) -> None:
    """Write blocks in the layout of RELION 3.1 and later. Numbers get six decimals."""
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"# {comment}\n" for comment in comments)
        for block in blocks:
            file.write(f"\n# version 30001\n\ndata_{block.name}\n\n")
            file.writelines(f"{line}\n" for line in _block_lines(block))
            file.write("\n")


def _block_lines(block: Block) -> Iterator[str]:
    labels = block.table.column_names
    if not block.is_loop:
        yield from (f"_{label} {_as_text(block.table[label])[0].as_py()}" for label in labels)
        return
    yield "loop_"
    yield from (f"_{label} #{number}" for number, label in enumerate(labels, 1))
    for batch in block.table.to_batches(ROWS_PER_PIECE):
        if len(batch):
            rows = pc.binary_join_element_wise(*map(_as_text, batch.columns), " ")
            yield "\n".join(rows.to_pylist())


def _as_text(column: pa.Array) -> pa.Array:
    if pa.types.is_floating(column.type):
        with np.errstate(over="ignore"):  # a value too large to round is written as inf
            column = pa.array(np.asarray(column, float).round(6))
    if not pa.types.is_string(column.type):
        return column.cast(pa.string())
    if pc.any(pc.match_substring_regex(column, _NEEDS_QUOTES)).as_py():
        return pa.array(map(_quoted, column.to_pylist()), pa.string())
    return column


def _quoted(value: str) -> str:
    if not re.search(_NEEDS_QUOTES, value, re.ASCII):
        return value
    for quote in "\"'":
        if not re.search(rf"{quote}\s|[\r\n]", value, re.ASCII):
            return f"{quote}{value}{quote}"
    raise InputError(f"the text {value!r} cannot be written in a STAR file")


def with_columns(table: pa.Table, columns: Mapping[str, object]) -> pa.Table:
    """The table with these columns replaced in place, or added at the end."""
    return pa.table({**dict(zip(table.column_names, table.columns, strict=True)), **columns})
