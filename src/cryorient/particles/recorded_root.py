"""How a table of ours records the folder where its stack paths start.

It is a column, since STAR tools drop comments and extra blocks, and merge optics groups. It is an
absolute path, since they write their output anywhere.
"""

import os
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

import pyarrow as pa
import pyarrow.compute as pc

from cryorient.io.star import with_columns
from cryorient.particles.metadata import STACK_ROOT, Metadata


def root_text(root: Path) -> str:
    """Percent-encoded, so that no tool trips over a space, a quote or a #."""
    return quote(os.fsencode(root.resolve()))


def take_recorded_root(metadata: Metadata) -> Metadata:
    """The table with the column turned into `recorded_root`.

    In a merged table, two stacks of one name must stay apart. So the names are made to start at
    the folder that holds all the roots, or are made absolute if some rows record none.
    """
    if STACK_ROOT not in metadata.rows.column_names:
        return metadata
    column, rows = metadata.rows[STACK_ROOT], metadata.rows.drop_columns(STACK_ROOT)
    texts = column.unique()
    roots = [_root_of(text) for text in texts.to_pylist()]
    if len(roots) == 1:
        return replace(metadata, rows=rows, recorded_root=roots[0])
    common = Path(os.path.commonpath(list(filter(None, roots)))) if all(roots) else None
    starts = [root.relative_to(common) if root and common else root for root in roots]
    prefixes = pa.array([f"{start}/" if start and start.parts else "" for start in starts])
    names = _with_prefixes(rows["rlnImageName"], prefixes.take(pc.index_in(column, texts)))
    return replace(metadata, rows=with_columns(rows, {"rlnImageName": names}), recorded_root=common)


def _root_of(text: str) -> Path | None:
    """None for the filler that a merge gives to rows of another program, such as `<NA>`."""
    root = Path(os.fsdecode(unquote_to_bytes(text)))
    return root if root.is_absolute() and "\0" not in str(root) else None


def _with_prefixes(names: pa.ChunkedArray, prefixes: pa.ChunkedArray) -> pa.ChunkedArray:
    parts = pc.extract_regex(names, r"(?s)^(?P<number>(?:[^@]*@)?)(?P<stack>.*)$")
    number, stack = (pc.struct_field(parts, part) for part in ("number", "stack"))
    prefixes = pc.if_else(pc.starts_with(stack, "/"), "", prefixes)
    return pc.binary_join_element_wise(number, prefixes, stack, "")
