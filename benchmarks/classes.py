"""Class averaging, scored by the referee, beside ASPIRE.

`python classes.py CASES OUT` scores the classes of gpcr-rough, gpcr-junk and the experimental sets.
"""

import json
import sys
from pathlib import Path

import mrcfile
import numpy as np
import starfile
from scipy.stats import mannwhitneyu
from timing import CRYORIENT, REFEREE, run, timed

from cryorient.imaging import Grid, distance_from_centre, resample

AVERAGED = 200
SHELL_RADII_ANGSTROM = (38, 64)  # of apoferritin
BETAGAL = REFEREE.parent / "data" / "betagal"


def compare(case, out, aspire_python):
    """On half 0 of a ribosome case, with 40 neighbours."""
    ours = classify(case / "blind_0.star", case / "particles_0.star", "C1", 40, out)
    if not aspire_python:
        return
    averaged = AVERAGED if case.name == "ribosome-ctf" else 0
    script = Path(__file__).resolve().with_name("aspire_classify.py")
    theirs = run(
        [aspire_python, script, case / "blind_0.star", 40, averaged, out / "aspire.npz"], cwd=out
    )
    theirs.seconds = float(theirs.output.split()[-1])
    print(f"  ASPIRE's neighbours     {theirs}  over ours: {theirs.seconds / ours.seconds:.2f}")
    found = np.load(out / "aspire.npz")
    print(
        "    {:.3f} within 18.2°, {:.3f} within 10°".format(
            *shares(found, case / "particles_0.star")
        )
    )
    if averaged:
        run([*CRYORIENT, "classify", case / "blind_0.star", "--all-averages", "-o", out / "all"])
        clean = clean_projections(case, out)
        averages = {
            "ours": mrcfile.mmap(out / "all" / "averages.mrcs").data[:AVERAGED],
            "ASPIRE's": found["averages"],
        }
        for name, images in averages.items():
            pairs = zip(at_64_pixels(images), at_64_pixels(clean), strict=True)
            # ASPIRE's phase flip makes protein dark, which should not count against it.
            misfit = np.mean([1 - abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) for a, b in pairs])
            print(f"  1 − correlation of {name} averages with the clean projections: {misfit:.3f}")


def experimental(out):
    """The β-galactosidase picks that have poses, without them, with 20 neighbours."""
    tables = starfile.read(BETAGAL / "particles_posed.star")
    tables["particles"] = tables["particles"].filter(regex="^(?!rlnAngle|rlnOrigin|rlnMaxValue)")
    starfile.write(tables, out / "blind.star")
    classify(out / "blind.star", BETAGAL / "particles_posed.star", "D2", 20, out, "--root", BETAGAL)


def classify(blind, truth, group, neighbours, out, *options):
    folder = out / "classes"
    ours = timed(
        [
            *CRYORIENT,
            "classify",
            blind,
            "--neighbours",
            neighbours,
            "-o",
            folder,
            "--overwrite",
            *options,
        ]
    )
    referee = [
        sys.executable,
        REFEREE / "score.py",
        "neighbours",
        truth,
        folder / "neighbours.npz",
        group,
    ]
    score = json.loads(run(referee).output)
    print(f"  classify                {ours}")
    print(
        "    {within_18:.3f} within 18.2°, {within_10:.3f} within 10°; "
        "median {median:.1f}°, and {median_after_alignment:.1f}° with the in-plane angle".format(
            **score
        )
    )
    return ours


def shares(found, truth):
    """ASPIRE can list an image twice, which the referee refuses, so its views are scored here."""
    rot, tilt = np.radians(
        starfile.read(truth)["particles"][["rlnAngleRot", "rlnAngleTilt"]].to_numpy().T
    )
    views = np.stack([np.cos(rot) * np.sin(tilt), np.sin(rot) * np.sin(tilt), np.cos(tilt)], axis=1)
    cosines = np.einsum("ni,nki->nk", views, views[found["index"]]) * np.where(
        found["mirror"], -1, 1
    )
    return [np.mean(cosines > np.cos(np.radians(limit))) for limit in (18.2, 10)]


def clean_projections(case, out):
    tables = starfile.read(case / "particles_0.star")
    starfile.write({**tables, "particles": tables["particles"][:AVERAGED]}, out / "poses.star")
    pixel_size = tables["optics"].rlnImagePixelSize[0]
    run(
        [
            "relion_project",
            "--i",
            case / "truth.mrc",
            "--ang",
            "poses.star",
            "--o",
            "clean",
            "--angpix",
            pixel_size,
        ],
        cwd=out,
    )
    return mrcfile.mmap(out / "clean.mrcs", permissive=True).data


def at_64_pixels(images):
    grid = Grid(images.shape[-1], 1.0)
    return resample(np.asarray(images), grid, grid.with_box(64))


def classes(star, out, *options):
    """Runs `classify`, and returns its table of particles."""
    print(f"{out.name}: {run([*CRYORIENT, 'classify', star, '-o', out, '--overwrite', *options])}")
    return starfile.read(out / "particles.star")["particles"]


def views(truth, out, group):
    command = [
        sys.executable,
        REFEREE / "score.py",
        "classes",
        truth,
        out / "particles.star",
        group,
    ]
    print(
        "  {within_20:.3f} within 20° of their class's view".format(
            **json.loads(run(command).output)
        )
    )


def junk(truth, rows):
    is_particle = starfile.read(truth)["particles"].refereeState.to_numpy() > 0
    scores = rows.cryorientParticleScore.to_numpy()
    particles, others = scores[is_particle], scores[~is_particle]
    print(f"  AUC {mannwhitneyu(particles, others).statistic / len(particles) / len(others):.3f}")
    print(f"  {np.mean(others > 5):.3f} of the junk scores above 5")
    purity = rows.assign(good=is_particle).groupby("rlnClassNumber").good.mean()
    print("  the fraction of particles in each class, by rank:", purity.round(2).tolist())


def bright_shells(out, rows):
    with mrcfile.open(out / "classes.mrcs") as stack:
        radii = distance_from_centre(stack.data.shape[-1], 2).ravel() * stack.voxel_size.x
        brightest = radii[stack.data.reshape(-1, len(radii)).argmax(axis=1)]
    is_shell = (brightest > SHELL_RADII_ANGSTROM[0]) & (brightest < SHELL_RADII_ANGSTROM[1])
    print(
        f"  {is_shell[rows.rlnClassNumber - 1].mean():.3f} in classes where the shell is brightest"
    )


def main(cases, out):
    for name in ("gpcr-rough", "gpcr-junk"):
        rows = classes(cases / name / "blind_0.star", out / name, "--classes", 50)
        views(cases / name / "particles_0.star", out / name, "C1")
    junk(cases / "gpcr-junk" / "particles_0.star", rows)
    classes(BETAGAL / "particles_posed.star", out / "betagal", "--classes", 20)
    views(BETAGAL / "particles_posed.star", out / "betagal", "D2")
    classes(BETAGAL / "particles_all_ctf.star", out / "betagal-all")
    rows = classes(BETAGAL.parent / "apoferritin" / "particles.star", out / "apoferritin")
    bright_shells(out / "apoferritin", rows)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
