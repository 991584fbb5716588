"""Time `symmetry` against a RELION reconstruction, as whole processes.

python benchmarks/symmetry_speed.py FOLDER   # the cases are built there once, by the referee
"""

import json
import sys
import tempfile
from pathlib import Path

from run import build
from timing import CRYORIENT, MPIRUN, timed

CASES = ("symmetry-1bxn", "symmetry-2buk")


def main(work, out):
    for name in ("gpcr", *CASES):
        build(name, work / name, seed=0)
    options = ["--i", "particles_1.star", "--o", out / "relion.mrc", "--ctf", "--pad", 2]
    command = [*MPIRUN, "-np", 2, "relion_reconstruct_mpi", *options, "--skip_gridding"]
    relion = timed(command, cwd=work / "gpcr")
    print(f"relion_reconstruct_mpi on a half of gpcr  {relion}")
    for name in CASES:
        for source in ("blind_0.star", "truth.mrc"):
            arguments = [work / name / source, "-o", out, "--overwrite", "--json"]
            ours = timed([*CRYORIENT, "symmetry", *arguments])
            group, ratio = json.loads(ours.output)["group"], ours.seconds / relion.seconds
            print(f"{name}/{source:13} {ours}  {group}, in {ratio:.2f} times RELION's time")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]).resolve(), Path(scratch))
