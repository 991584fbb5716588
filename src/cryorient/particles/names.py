"""Image names of the form `number@stack`, and matching two tables by them."""

import posixpath
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cryorient.arrays import Array
from cryorient.compute.threads import parallel_map
from cryorient.errors import InputError
from cryorient.limits import MAX_PARTICLES
from cryorient.particles.metadata import Metadata


@dataclass(frozen=True)
class ImageNames:
    """Particle i is image `number[i]`, counted from 1, of `stacks[stack_index[i]]`.

    `unnumbered` (n,) marks names with no `@`, which stand for a file of one image.
    """

    stacks: list[str]
    stack_index: Array
    number: Array
    unnumbered: Array

    @classmethod
    def parse(cls, metadata: Metadata) -> "ImageNames":
        names = metadata.rows["rlnImageName"]
        numbered = pc.match_substring(names, "@")
        if not pc.all(numbered).as_py():
            names = pc.if_else(numbered, names, pc.binary_join_element_wise("1", names, "@"))
        parts = pc.split_pattern(names, "@", max_splits=1)
        digits = pc.list_element(parts, 0)
        is_number = pc.and_(pc.ascii_is_decimal(digits), pc.less(pc.binary_length(digits), 19))
        number = pc.if_else(is_number, digits, "0").cast(pa.int64()).to_numpy()
        if len(bad := np.flatnonzero((number < 1) | (number > MAX_PARTICLES))):
            raise InputError(
                f"{metadata.path}: particle {bad[0] + 1} is named {names[bad[0]].as_py()!r}; "
                "expected number@stack, with numbers from 1"
            )
        encoded = pc.dictionary_encode(pc.list_element(parts, 1)).combine_chunks()
        spellings = [
            posixpath.normpath(name.removesuffix(":mrcs").removesuffix(":mrc"))
            for name in encoded.dictionary.to_pylist()
        ]
        stacks = {name: index for index, name in enumerate(dict.fromkeys(spellings))}
        stack_index = np.array([stacks[name] for name in spellings])[np.asarray(encoded.indices)]
        return cls(list(stacks), stack_index, number, ~np.asarray(numbered))

    def name(self, row: int) -> str:
        return f"{self.number[row]}@{self.stacks[self.stack_index[row]]}"

    def some(self, rows: Array, most: int = 5) -> str:
        """The first few names of these rows, for a message."""
        more = f" and {len(rows) - most:,} more" if len(rows) > most else ""
        return ", ".join(map(self.name, rows[:most])) + more


def match_rows(given: ImageNames, wanted: ImageNames) -> Array | str:
    """For each wanted particle its row among the given ones, or else what is wrong.

    Zero padding does not matter, and one stack's path may be the tail of the other's.
    """
    span = MAX_PARTICLES + 1
    given_keys = _same_stacks(given.stacks, wanted.stacks)[given.stack_index] * span + given.number
    wanted_keys = wanted.stack_index * span + wanted.number
    given_order, wanted_order = parallel_map(np.argsort, (given_keys, wanted_keys))
    given_sorted, wanted_sorted = given_keys[given_order], wanted_keys[wanted_order]
    faults = {
        "repeated": (given, given_order[1:][np.diff(given_sorted) == 0]),
        "repeated in the truth": (wanted, wanted_order[1:][np.diff(wanted_sorted) == 0]),
    }
    if not np.array_equal(given_sorted, wanted_sorted):
        faults["missing"] = (wanted, np.flatnonzero(~np.isin(wanted_keys, given_keys)))
        faults["extra"] = (given, np.flatnonzero(~np.isin(given_keys, wanted_keys)))
    if fault := ", ".join(
        f"{len(rows):,} {kind} (such as {names.name(rows[0])})"
        for kind, (names, rows) in faults.items()
        if len(rows)
    ):
        return fault
    rows = np.empty_like(given_order)
    rows[wanted_order] = given_order
    return rows


def _same_stacks(given: list[str], wanted: list[str]) -> Array:
    """Each given stack's index among the wanted, or a new index if no single one is it."""
    exact = {name: index for index, name in enumerate(wanted)}
    ending_in = defaultdict(list)
    for name, index in exact.items():
        for tail in _tails(name):
            ending_in[tail].append(index)

    def find(name: str, otherwise: int) -> int:
        found = ending_in[name] + [exact[tail] for tail in _tails(name) if tail in exact][:1]
        return exact.get(name, found[0] if len(found) == 1 else otherwise)

    return np.array([find(name, len(wanted) + index) for index, name in enumerate(given)])


def _tails(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(1, len(parts))]
