"""How often `symmetry` is right, undecided or wrong, on molecules that are generated afresh.

python benchmarks/symmetry_rates.py table   # against SNR and the number of particles
python benchmarks/symmetry_rates.py hard    # side views, rings, high folds, noise
"""

import argparse
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

import cryorient
from cryorient.imaging import Grid
from cryorient.io.mrc import write_stack
from cryorient.io.star import with_columns
from cryorient.particles.relion import write_relion
from cryorient.simulation.microscope import Microscope
from cryorient.simulation.molecules import Molecule, generate_molecule

GROUPS = ("C1", "C2", "C3", "C5", "D2", "D4", "T", "O")
SNRS, COUNTS = (0.01, 0.03, 0.1), (1000, 5000)
# The spread of the tilt in degrees, and the fraction of top views among side views.
VIEWS = {"side": (3, 0), "nearly side": (12, 0), "side and top": (5, 0.2), "mostly top": (10, 0.9)}
UNEVEN = [
    ("C4", "nearly side"),
    ("D3", "mostly top"),
    ("D7", "side and top"),
    ("ring12", "side and top"),
]
BOX, BOX_PER_DIAMETER, SHIFT_ANGSTROM = 64, 1.45, 3.0


def molecule(name, rng):
    """`ring` is smooth. `ringN` has N subunits that touch, and so is smooth at low resolution."""
    if not name.startswith("ring"):
        return generate_molecule(cryorient.point_group(name), rng)
    fold = int(name[4:] or 180)
    subunit = rng.normal(size=(6, 3)) * (7, 5, 14) + (55, 0, 0)
    atoms = (subunit[:, None] + 3.5 * rng.normal(size=(6, 1200 // fold, 3))).reshape(-1, 3)
    atoms = atoms @ cryorient.point_group(f"C{fold}").operators.transpose(0, 2, 1)
    atoms = atoms.reshape(-1, 3)
    return Molecule(atoms - atoms.mean(axis=0), np.ones(len(atoms)))


def answer(name, snr, count, seed, views="all"):
    rng = np.random.default_rng([seed, count, round(1e4 * snr), *name.encode()])
    atoms = molecule(name, rng)
    density = atoms.density(Grid(BOX, BOX_PER_DIAMETER * atoms.diameter_angstrom / BOX))
    microscope = Microscope(count, snr, SHIFT_ANGSTROM, with_ctf=True)
    table = microscope.draw_table(density, "particles.mrcs", 0, rng)
    if views != "all":
        spread_degrees, top_fraction = VIEWS[views]
        tilts = rng.normal(np.where(rng.random(count) < top_fraction, 0, 90), spread_degrees)
        table = replace(table, rows=with_columns(table.rows, {"rlnAngleTilt": np.abs(tilts)}))
    with tempfile.TemporaryDirectory() as folder:
        images = microscope.images(density, table, rng)
        write_stack(Path(folder, "particles.mrcs"), images, count, density.grid)
        write_relion(Path(folder, "particles.star"), table, root=None)
        result = cryorient.find_symmetry(Path(folder, "particles.star"), seed=seed)
    truth = None if name == "ring" else name.replace("ring", "C")
    outcome = "undecided" if result.group is None else "right" if result.group == truth else "wrong"
    print(
        f"{name}, {views} views, SNR {snr:g}, {count}: {result.group}, {outcome} ({result.reason})"
    )
    return outcome


def table(seed):
    rows = [
        f"| SNR | {' | '.join(f'{count:,}' for count in COUNTS)} |",
        "|---" * (1 + len(COUNTS)) + "|",
    ]
    for snr in SNRS:
        cells = [Counter(answer(name, snr, count, seed) for name in GROUPS) for count in COUNTS]
        texts = (f"{cell['right']} / {cell['undecided']} / {cell['wrong']}" for cell in cells)
        rows.append(f"| {snr:g} | {' | '.join(texts)} |")
    print("\nRight / undecided / wrong", *rows, sep="\n")


def hard(seed):
    for name in ("ring", "ring11", "ring12", "ring13", "ring24", "D12", "I"):
        answer(name, 0.08, 3000, seed)
    for name in ("C1", "C4", "C7", "D3", "D7", "ring12"):
        answer(name, 0.08, 3000, seed, "side")
    for name, views in UNEVEN:
        answer(name, 0.08, 3000, seed, views)
    answer("C3", 1e-9, 3000, seed)
    answer("C3", 0.08, 50, seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("table", "hard"))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    {"table": table, "hard": hard}[arguments.part](arguments.seed)
