"""Small simulated mixtures of a molecule's states."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

import cryorient
from cryorient.imaging import Grid
from cryorient.io.mrc import write_stack
from cryorient.io.star import with_columns
from cryorient.particles.relion import write_relion
from cryorient.simulation.microscope import Microscope
from cryorient.simulation.molecules import Molecule, generate_molecule

GRID, DIAMETER_ANGSTROM = Grid(32, 6.0), 125.0


def molecule(group="C1", seed=0):
    rng = np.random.default_rng(seed)
    return generate_molecule(cryorient.point_group(group), rng, DIAMETER_ANGSTROM)


def domain(atoms, direction, fraction):
    """(n,) the atoms that are nearest to the tip of the molecule in some direction."""
    positions = atoms.positions_angstrom
    distances = np.linalg.norm(positions - positions[(positions @ direction).argmax()], axis=1)
    return distances < np.quantile(distances, fraction)


def without(atoms, part):
    return Molecule(atoms.positions_angstrom[~part], atoms.strengths[~part])


def moved(atoms, part, step_angstrom):
    return replace(
        atoms, positions_angstrom=atoms.positions_angstrom + np.outer(part, step_angstrom)
    )


def mixture(folder, states, counts, snr=0.3, junk_share=0.0, seed=0):
    """Particles in random order, whose column `state` counts from 1."""
    rng, tables, stacks = np.random.default_rng(seed), [], []
    for number, (atoms, count) in enumerate(zip(states, counts, strict=True), 1):
        microscope, density = Microscope(count, snr, 2.0, True, junk_share), atoms.density(GRID)
        table = microscope.draw_table(density, f"{number}.mrcs", 0, rng)
        stacks.append(folder / f"{number}.mrcs")
        write_stack(stacks[-1], microscope.images(density, table, rng), count, GRID)
        tables.append(with_columns(table.rows, {"state": np.full(count, number)}))
    rows = pa.concat_tables(tables).take(rng.permutation(sum(counts)))
    rows = with_columns(rows, {"rlnRandomSubset": rng.integers(1, 3, len(rows))})
    write_relion(folder / "particles.star", replace(table, rows=rows), root=None)
    return cryorient.read_particles(folder / "particles.star")


def column(particles, name):
    return particles.metadata.numbers(name)


def share_right(particles):
    """For states that are numbered from the commonest."""
    return np.mean(column(particles, "rlnClassNumber") == column(particles, "state"))
