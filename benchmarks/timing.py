"""Run a whole process, and measure its time and memory."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

REFEREE = Path(__file__).resolve().parents[2] / "shared" / "referee"
CRYORIENT = [sys.executable, "-m", "cryorient"]
MPIRUN = ["mpirun", "--oversubscribe", "--mca", "btl", "self,vader"]
if os.geteuid() == 0:
    MPIRUN.append("--allow-run-as-root")


@dataclass
class Run:
    """`peak_gb` is that of the largest single process. `private_gb` leaves out mapped files."""

    seconds: float
    peak_gb: float
    private_gb: float
    output: str

    def __str__(self):
        return f"{self.seconds:6.1f} s {self.peak_gb:5.2f} GB"


def run(command, cwd=None):
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), cwd=cwd, stdout=output, stderr=errors)
        private_bytes = [0]
        threading.Thread(
            target=watch_memory, args=(process.pid, private_bytes), daemon=True
        ).start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if status:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{errors.read()}")
        unit_bytes = 1 if sys.platform == "darwin" else 1024
        peak_gb = usage.ru_maxrss * unit_bytes / 1e9
        return Run(seconds, peak_gb, max(private_bytes) / 1e9, output.read())


def watch_memory(pid, private_bytes):
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        while True:
            memory = process.memory_info()
            private_bytes.append(memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.02)


def timed(command, cwd=None):
    """One run to warm the caches, then the one that counts."""
    run(command, cwd)
    return run(command, cwd)
