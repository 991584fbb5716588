"""Time `screen` on ten data sets beside `predict` and `reconstruct` on one, as whole processes.

python benchmarks/screening.py [--particles N] [--box N] [--snr X]
"""

import argparse
import json
import tempfile
from pathlib import Path

from timing import CRYORIENT, run, timed


def main(work, particles, box, snr):
    size = ["--particles", particles, "--box", box, "--snr", snr]
    run([*CRYORIENT, "simulate", "-o", work / "apo", *size])
    run([*CRYORIENT, "train", work / "apo/particles_0.star", "-o", work / "model"])
    data_sets = []
    for seed in range(1, 6):
        extras = ["--ligand", 40, "--junk", 0.2, "--seed", seed]
        folder = work / f"bound_{seed}"
        run([*CRYORIENT, "simulate", work / "apo/truth.mrc", "-o", folder, *size, *extras])
        data_sets += [folder / f"particles_{half}.star" for half in (0, 1)]

    poses = work / "poses.star"
    predict = timed(
        [*CRYORIENT, "predict", work / "model", data_sets[0], "-o", poses, "--overwrite"]
    )
    reconstruct = timed([*CRYORIENT, "reconstruct", poses, "-o", work / "map.mrc", "--overwrite"])
    screen = [*CRYORIENT, "screen", work / "model", "-o", work / "screen", "--overwrite", "--json"]
    one, ten = run([*screen, data_sets[0]]), run([*screen, *data_sets])
    print(f"predict      {predict}\nreconstruct  {reconstruct}")
    print(f"screen, one  {one}\nscreen, ten  {ten}")
    ratio = ten.seconds / 10 / (predict.seconds + reconstruct.seconds)
    print(f"ten screened over ten of each: {ratio:.2f}")
    print("peaks in σ:", [round(row["peak_sigma"], 1) for row in json.loads(ten.output)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--particles", type=int, default=5000)
    parser.add_argument("--box", type=int, default=128)
    parser.add_argument("--snr", type=float, default=0.01)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), **vars(parser.parse_args()))
