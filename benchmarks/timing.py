"""Run a whole process, and measure its time and memory."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

REFEREE = Path(__file__).resolve().parents[2] / "shared" / "referee"
CRYORIENT = [sys.executable, "-m", "cryorient"]
MPIRUN = ["mpirun", "--oversubscribe", "--mca", "btl", "self,vader"]
if os.geteuid() == 0:
    MPIRUN.append("--allow-run-as-root")


@dataclass
class Run:
    """`peak_gb` is that of the largest single process."""

    seconds: float
    peak_gb: float
    output: str

    def __str__(self):
        return f"{self.seconds:6.1f} s {self.peak_gb:5.2f} GB"


def run(command, cwd=None):
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), cwd=cwd, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if status:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{errors.read()}")
        unit_bytes = 1 if sys.platform == "darwin" else 1024
        return Run(seconds, usage.ru_maxrss * unit_bytes / 1e9, output.read())


def timed(command, cwd=None):
    """One run to warm the caches, then the one that counts."""
    run(command, cwd)
    return run(command, cwd)
