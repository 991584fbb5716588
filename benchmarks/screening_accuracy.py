"""What `screen` finds in data from the referee, whose truth is known.

python benchmarks/screening_accuracy.py FOLDER [PART ...]   # the cases are built there once
"""

import argparse
import sys
import tempfile
from pathlib import Path

import mrcfile
import numpy as np
import pandas as pd
import starfile
from run import build
from scipy import ndimage
from timing import REFEREE, run

import cryorient

MOLECULES, BETAGAL = REFEREE.parent / "data/molecules", REFEREE.parent / "data/betagal"
LIKE_GPCR = "--halves 1 --box 128 --shift 3 --preferred 0.3 --messy"
LIGAND_ATOMS, JUNK_OF_A_KIND = 40, 1429  # three kinds are 30% beside 10,000 particles


def made(folder, molecule, count, seed, snr=0.01):
    if not (folder / "blind_0.star").exists():
        options = ["--n", count, "--seed", seed, "--snr", snr, *LIKE_GPCR.split()]
        run([sys.executable, REFEREE / "make_particles.py", molecule, folder, *options])
    return folder


def strangers(work):
    """Folders of noise, of blobs like ice, and of another protein."""
    blobs = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(128,) * 3), 7)
    radii = np.linalg.norm(np.indices(blobs.shape) - 64, axis=0)
    ice = np.maximum(blobs - 0.5 * blobs.std(), 0) * np.exp(-((radii / 36) ** 6))
    mrcfile.write(work / "ice.mrc", ice.astype(np.float32), overwrite=True)
    return [
        made(work / "noise", MOLECULES / "8tso.npz", JUNK_OF_A_KIND, 11, snr=1e-12),
        made(work / "ice", work / "ice.mrc", JUNK_OF_A_KIND, 12),
        made(work / "8tso", MOLECULES / "8tso.npz", JUNK_OF_A_KIND, 13),
    ]


def gpcr_model(work):
    build("gpcr", work / "gpcr", seed=0)
    return cryorient.train(work / "gpcr/particles_0.star")


def masked_resolution(first, second, mask):
    return cryorient.fsc(first, second, mask=mask).fsc.resolution_angstrom(0.5)


def honesty(work, out):
    model, gpcr = gpcr_model(work), work / "gpcr"
    folders = [gpcr, *strangers(work)]
    tables = [gpcr / "blind_1.star", *(folder / "blind_0.star" for folder in folders[1:])]
    row, *others = cryorient.screen(model, tables, out)
    print({folder.name: own["status"] for folder, own in zip(folders[1:], others, strict=True)})
    true = masked_resolution(out / row["folder"] / "map.mrc", gpcr / "truth.mrc", gpcr / "mask.mrc")
    print(f"gpcr: reported {row['resolution_angstrom']:.2f} Å, against the truth {true:.2f} Å")

    predicted = cryorient.predict(model, tables[0])
    right = cryorient.score(predicted, gpcr / "particles_1.star").angle_degrees < 5
    confidence = predicted.poses.confidence
    gaps = np.bincount(np.minimum(10 * confidence, 9).astype(int), confidence - right)
    print(f"expected calibration error: {np.abs(gaps).sum() / len(right):.3f}")


def junk(work, out):
    model, parts = gpcr_model(work), []
    for table in [work / "gpcr/blind_1.star", *(own / "blind_0.star" for own in strangers(work))]:
        blocks = starfile.read(table)
        rows = blocks["particles"].drop(columns="rlnRandomSubset")
        parts.append(
            rows.assign(rlnImageName=rows.rlnImageName.str.replace("@", f"@{table.parent}/"))
        )
    starfile.write({**blocks, "particles": pd.concat(parts)}, out / "mixed.star")
    (row,) = cryorient.screen(model, out / "mixed.star", out / "screen")
    kept = starfile.read(out / "screen" / row["folder"] / "particles.star")["particles"]
    shares = [part.rlnImageName.isin(kept.rlnImageName).mean() for part in parts]
    print("kept: particles {:.1%}; noise {:.1%}, ice {:.1%}, 8tso {:.1%}".format(*shares))
    print(f"junk dropped: {1 - np.mean(shares[1:]):.1%}")


def ligand(work, out):
    atoms = dict(np.load(MOLECULES / "8wg7.npz"))
    order = np.argsort(np.linalg.norm(atoms["xyz"].astype(float), axis=1))
    centre = atoms["xyz"][order[:LIGAND_ATOMS]].astype(float).mean(axis=0)
    rest = {name: atoms[name][order[LIGAND_ATOMS:]] for name in ("xyz", "number")}
    np.savez(work / "bare.npz", **atoms | rest)
    bare = made(work / "bare", work / "bare.npz", 20_000, 21)
    bound = made(work / "bound", MOLECULES / "8wg7.npz", 20_000, 22)
    models = {own: cryorient.train(own / "particles_0.star") for own in (bare, bound)}

    (row,) = cryorient.screen(models[bare], bound / "blind_0.star", out / "bound")
    distance = np.linalg.norm(row["peak_position_angstrom"] - centre)
    print(f"the strongest peak: {row['peak_sigma']:+.1f} σ, {distance:.1f} Å from the ligand")

    (row,) = cryorient.screen(models[bound], bare / "blind_0.star", out / "bare")
    truths = [cryorient.read_map(own / "truth.mrc").density for own in (bare, bound)]
    # Both truths have a maximum of 1, so first bring them to one scale.
    protein = truths[0] * np.median((truths[1] / (truths[0] + 1e-9))[truths[0] > 0.3])
    own = truths[1] - protein
    design = np.stack([protein.ravel(), own.ravel()], axis=1).astype(float)
    halves = [out / "bare" / row["folder"] / f"half{half}.mrc" for half in (1, 2)]
    maps = {
        "half maps": sum(cryorient.read_map(path).density for path in halves),
        "a map from the true poses": cryorient.reconstruct(bare / "particles_0.star").map.density,
    }
    for title, density in maps.items():
        of_protein, of_ligand = np.linalg.lstsq(design, density.ravel())[0]
        print(f"density of an absent ligand in {title}: {of_ligand / of_protein:.0%}")


def experimental(work, out):
    posed, picks = (
        cryorient.read_particles(BETAGAL / name)
        for name in ("particles_posed.star", "particles_all_ctf.star")
    )
    of_posed, of_picks = (np.array(own.table["rlnMicrographName"]) for own in (posed, picks))
    first = np.unique(of_posed)[:5]
    known, new = posed[np.isin(of_posed, first)], picks[~np.isin(of_picks, first)]
    model, training = (
        job(known, symmetry="D2") for job in (cryorient.train, cryorient.reconstruct)
    )
    new.save(out / "new.star")
    (row,) = cryorient.screen(model, out / "new.star", out / "screen")
    folder = out / "screen" / row["folder"]
    kept, dropped = (starfile.read(folder / name) for name in ("particles.star", "junk.star"))
    together = pd.concat([kept["particles"], dropped["particles"]])
    starfile.write({**kept, "particles": together}, folder / "all.star")
    for title, name in (("kept", "particles.star"), ("all", "all.star")):
        particles = cryorient.read_particles(folder / name, root=BETAGAL)
        found = cryorient.reconstruct(particles, symmetry="D2").map
        compared = cryorient.fsc(found, training.map, mask=out / "screen/mask.mrc").to_dict()
        print(
            f"{title}: {len(particles)} picks, FSC 0.5 at {compared['resolution_05_angstrom']:.2f} "
            f"Å, mean FSC {np.mean(compared['fsc'][1:]):.3f}, last shell {compared['fsc'][-1]:.3f}"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (honesty, junk, ligand, experimental)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](arguments.folder.resolve(), Path(scratch))
