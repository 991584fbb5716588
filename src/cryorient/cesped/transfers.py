"""One local file, joined from checked parts, whose download can be taken up again."""

import hashlib
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from cryorient.cesped.zenodo import RemoteFile, Zenodo
from cryorient.errors import InputError

log = logging.getLogger(__name__)

BYTES_PER_READ = 1 << 20
ATTEMPTS_AT_A_CHECKSUM = 3


@dataclass(frozen=True)
class Transfer:
    target: Path
    parts: list[RemoteFile]

    @property
    def draft(self) -> Path:
        return self.target.with_name(f".{self.target.name}.download")

    @property
    def size_bytes(self) -> int:
        return sum(part.size_bytes for part in self.parts)

    @property
    def missing_bytes(self) -> int:
        return max(self.size_bytes - (self.draft.stat().st_size if self.draft.exists() else 0), 0)

    def is_needed(self, overwrite: bool) -> bool:
        """Look at a target that is there. The first parts, as cesped leaves them, are built on."""
        if not self.target.exists():
            return True
        size, good = self.target.stat().st_size, 0
        with self.target.open("rb") as file:
            for part in self.parts:
                if not _holds(file, good, part):
                    break
                good += part.size_bytes
        if good == size == self.size_bytes:
            return False
        if good == size and not self.target.is_symlink():
            self.target.replace(self.draft)
        elif not overwrite:
            raise InputError(
                f"{self.target}: differs from the published file; pass --overwrite to replace it"
            )
        return True

    def run(self, zenodo: Zenodo) -> None:
        self.draft.touch()
        with self.draft.open("rb+") as file:
            start = 0
            for number, part in enumerate(self.parts, 1):
                log.info(
                    "%s: part %d of %d, %.0f of %.0f MB done",
                    *(self.target, number, len(self.parts), start / 1e6, self.size_bytes / 1e6),
                )
                self._fetch(zenodo, part, file, start)
                start += part.size_bytes
            file.truncate(start)
            os.fsync(file.fileno())
        self.draft.replace(self.target)

    def _fetch(self, zenodo: Zenodo, part: RemoteFile, file: BinaryIO, start: int) -> None:
        for _ in range(ATTEMPTS_AT_A_CHECKSUM):
            zenodo.complete(part, file, start)
            if _holds(file, start, part):
                return
            log.warning("%s: %s has the wrong checksum", self.target, part.name)
            file.truncate(start)
        raise InputError(
            f"{self.target}: {part.name} arrived damaged {ATTEMPTS_AT_A_CHECKSUM} times; "
            "the parts before it are kept for the next run"
        )


def _holds(file: BinaryIO, start: int, part: RemoteFile) -> bool:
    digest, left = hashlib.md5(usedforsecurity=False), part.size_bytes
    file.seek(start)
    while left > 0 and (data := file.read(min(left, BYTES_PER_READ))):
        digest.update(data)
        left -= len(data)
    return left == 0 and digest.hexdigest() == part.md5
