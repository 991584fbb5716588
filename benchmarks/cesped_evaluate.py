"""Run cesped's evaluation offline, in cesped's own environment, and print its figures as JSON.

python cesped_evaluate.py ENTRY HALF0.star HALF1.star MPIRUN...
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

from cesped import evaluateEntry

entry, half0, half1, *mpirun = sys.argv[1:]
with tempfile.TemporaryDirectory() as scratch:
    # A linked copy of the entry, with the markers and the mask that keep cesped off the network.
    copy, out, wrappers = (Path(scratch, name) for name in ("entry", "out", "bin"))
    for folder in (copy, out, wrappers):
        folder.mkdir()
    for path in Path(entry).iterdir():
        (copy / path.name).symlink_to(path)
    for half in (0, 1):
        (copy / f"SUCCESSFUL_DOWNLOAD_{half}.txt").touch()
    shutil.copy(copy / "mask.mrc", out)
    # RELION 3.1 needs this flag to divide as RELION 4 does.
    wrapper = wrappers / "relion_reconstruct_mpi"
    wrapper.write_text('#!/bin/sh\nexec relion_reconstruct_mpi "$@" --skip_gridding\n')
    wrapper.chmod(0o755)
    with mock.patch.object(evaluateEntry.json, "dump"):  # it fails on NumPy 2's floats
        metrics = evaluateEntry.evaluate(
            "entry",
            half0,
            half1,
            "SO3",
            benchmarkDir=scratch,
            relionBinDir=str(wrappers),
            mpirun=" ".join(mpirun),
            relionSingularity=None,
            n_cpus=2,
            outdir=str(out),
        )
print(json.dumps({key: float(value) for key, value in metrics.items()}))
