"""List and fetch the files of Zenodo records, through dropped connections and rate limits."""

import logging
import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import BinaryIO
from urllib.parse import quote

import httpx

from cryorient import __version__
from cryorient.errors import InputError

log = logging.getLogger(__name__)

SERVER_VARIABLE, USUAL_SERVER = "CRYORIENT_ZENODO_URL", "https://zenodo.org"
ATTEMPTS = 8
FIRST_PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 3700.0  # Zenodo's longest limit is by the hour
TIMEOUT_SECONDS = 60.0


@dataclass(frozen=True)
class RemoteFile:
    record: int
    name: str
    size_bytes: int
    md5: str


class Zenodo:
    """A connection to Zenodo, or to the mirror that `CRYORIENT_ZENODO_URL` names."""

    def __init__(self) -> None:
        self._server = os.environ.get(SERVER_VARIABLE, USUAL_SERVER).rstrip("/")
        headers = {"User-Agent": f"cryorient/{__version__}", "Accept-Encoding": "identity"}
        self._client = httpx.Client(headers=headers, timeout=TIMEOUT_SECONDS, follow_redirects=True)
        self._failures, self._pause_seconds = 0, 0.0

    def close(self) -> None:
        self._client.close()

    def files(self, record: int) -> list[RemoteFile]:
        """Zenodo has named the fields of a record's files in two ways. Both are understood."""
        address, self._failures = f"{self._server}/api/records/{record}", 0
        while True:
            with self._attempt(address):
                response = self._checked(self._client.get(address))
                break
        try:
            return [
                RemoteFile(
                    record,
                    str(file.get("key") or file["filename"]),
                    int(file["size"] if "size" in file else file["filesize"]),
                    file["checksum"].removeprefix("md5:").lower(),
                )
                for file in response.json()["files"]
            ]
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{address}: does not list files as Zenodo does") from error

    def complete(self, remote: RemoteFile, file: BinaryIO, start: int) -> None:
        """Append what is missing of `remote` to a file in which it begins at byte `start`."""
        address = f"{self._server}/records/{remote.record}/files/{quote(remote.name, safe='')}"
        end, furthest = start + remote.size_bytes, 0
        while (position := file.seek(0, os.SEEK_END)) < end:
            if position > furthest or not furthest:  # only failures that gain nothing count
                furthest, self._failures = max(position, 1), 0
            rest = {"Range": f"bytes={position - start}-"} if position > start else {}
            with self._attempt(address), self._client.stream("GET", address, headers=rest) as reply:
                if self._checked(reply).status_code != HTTPStatus.PARTIAL_CONTENT:
                    file.truncate(file.seek(start))
                for data in reply.iter_bytes():
                    file.write(data[: end - file.tell()])
                    if file.tell() == end:
                        return
                raise httpx.ReadError("the file is shorter than its record says")

    def _checked(self, response: httpx.Response) -> httpx.Response:
        self._pause_seconds = _asked_pause_seconds(response)
        return response.raise_for_status()

    @contextmanager
    def _attempt(self, address: str) -> Iterator[None]:
        """Wait for as long as is due. Swallow an error that is worth another attempt."""
        if self._pause_seconds > LONGEST_PAUSE_SECONDS:
            hours = self._pause_seconds / 3600
            raise InputError(f"{address}: the server asks for a pause of {hours:.1f} hours")
        if self._pause_seconds:
            log.info("Waiting %.0f s for the server", math.ceil(self._pause_seconds))
            time.sleep(self._pause_seconds)
        self._pause_seconds = 0
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause, passing = str(error) or type(error).__name__, _may_pass(error)
            if isinstance(error, httpx.HTTPStatusError):
                cause = f"HTTP {error.response.status_code} {error.response.reason_phrase}"
            self._failures += 1
            if not passing or self._failures == ATTEMPTS:
                raise InputError(
                    f"{address}: {cause}; what has arrived is kept for the next run"
                ) from error
            log.warning("%s: %s; trying again", address, cause)
            backoff = FIRST_PAUSE_SECONDS * 2 ** (self._failures - 1)
            self._pause_seconds = max(self._pause_seconds, backoff)


def _may_pass(error: Exception) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.is_server_error or error.response.status_code in (408, 429)
    return isinstance(error, httpx.TransportError) and not isinstance(
        error, httpx.UnsupportedProtocol
    )


def _asked_pause_seconds(response: httpx.Response) -> float:
    """How long the server wants to be left alone. Its times are read against its own clock."""
    headers = response.headers
    # Zenodo sends Retry-After with every reply, so it counts only once the quota is spent.
    if response.is_success and headers.get("X-RateLimit-Remaining") != "0":
        return 0
    now = _epoch_seconds(headers.get("Date", "")) or time.time()
    after = headers.get("Retry-After", "")
    if re.fullmatch(r"[0-9]{1,12}", after):
        return int(after)
    until = _epoch_seconds(after) or _epoch_seconds(headers.get("X-RateLimit-Reset", "")) or now
    return max(until - now, 0)


def _epoch_seconds(text: str) -> float | None:
    if re.fullmatch(r"[0-9]{1,12}(\.[0-9]*)?", text):
        return float(text)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(text).timestamp()
    return None
