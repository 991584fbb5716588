"""Divide particles into two independent halves."""

import logging

import numpy as np
import pyarrow.compute as pc

from cryorient.arrays import Array
from cryorient.errors import InputError
from cryorient.particles.metadata import Metadata

log = logging.getLogger(__name__)


def has_half_sets(metadata: Metadata) -> bool:
    """Whether `rlnRandomSubset` takes exactly two values."""
    subsets = np.unique(metadata.numbers("rlnRandomSubset", 1))
    return len(subsets) == 2 and bool(np.isfinite(subsets).all())


def split_halves(metadata: Metadata, stack_index: Array, number: Array, seed: int) -> Array:
    """Each particle's half, 0 or 1: the file's, or else a seeded split.

    Picks from one micrograph can overlap and so share noise, which is why micrographs stay whole
    wherever that gives halves of a like size. Rows that name one image always stay together.
    """
    if has_half_sets(metadata):
        subset = metadata.numbers("rlnRandomSubset")
        return (subset == subset.max()).astype(int)
    units = {"particle": np.unique_inverse(stack_index * (number.max() + 1) + number)[1]}
    if "rlnMicrographName" in metadata.rows.column_names:
        names = pc.dictionary_encode(metadata.rows["rlnMicrographName"]).combine_chunks()
        units = {"micrograph": np.asarray(pc.rank(names.dictionary))[names.indices] - 1} | units
    for kind, unit in units.items():
        sizes = np.bincount(unit.astype(int))
        order = np.random.default_rng(seed).permutation(len(sizes))
        middles = np.empty(len(sizes))
        middles[order] = np.cumsum(sizes[order]) - sizes[order] / 2
        half = (middles > len(unit) / 2).astype(int)[unit]
        if 0.3 < half.mean() < 0.7:
            log.info(
                "%s: has no two half sets; split by %s with seed %d", metadata.path, kind, seed
            )
            return half
    raise InputError(f"{metadata.path}: has too few particles to split into two halves")
