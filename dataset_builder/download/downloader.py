"""Download files in parallel, or one member of a zip archive with HTTP range requests.

Each file is renamed to its final path only after it passes validation.
"""

import io
import shutil
import zipfile
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from fsspec.spec import AbstractBufferedFile

from dataset_builder.common.progress import log_message, show_progress

from .transfer import (
    InvalidContentError,
    RangesUnsupportedError,
    RemoteFileNotFoundError,
    ServerUnreachableError,
    TransferError,
    TransferSession,
)

WORKER_COUNT = 16
MAX_CONSECUTIVE_FAILURES = 32  # after this many failed files, the server is assumed to be down
ARCHIVE_BLOCK_SIZE = 1 << 20  # the bytes that a range request reads ahead


@dataclass(frozen=True)
class Download:
    url: str
    path: Path
    validate: Callable[[Path], None]  # raises InvalidContentError if the file is incomplete or has unexpected content

    @property
    def partial_path(self) -> Path:
        return self.path.with_name(self.path.name + ".part")

    def is_complete(self) -> bool:
        if not self.path.is_file():
            return False
        try:
            self.validate(self.path)
        except InvalidContentError:
            return False
        return True

    def validate_and_rename(self) -> None:
        try:
            self.validate(self.partial_path)
        except InvalidContentError:
            self.partial_path.unlink()
            raise
        self.partial_path.replace(self.path)


def fetch_file(download: Download, session: TransferSession) -> None:
    """Fetch one file, resuming from `download.partial_path` if it exists."""

    def resume_download() -> None:
        with download.partial_path.open("ab", buffering=0) as output_file:
            session.append_response(download.url, output_file)
        download.validate_and_rename()

    def count_received_bytes() -> int:
        return download.partial_path.stat().st_size if download.partial_path.exists() else 0

    download.path.parent.mkdir(parents=True, exist_ok=True)
    try:
        session.retry_transfer(download.url, resume_download, count_received_bytes)
    finally:
        if not count_received_bytes():
            download.partial_path.unlink(missing_ok=True)


def download_files(downloads: Sequence[Download], progress_title: str) -> dict[Download, TransferError]:
    """Fetch the files in parallel, and return the error of each failed download."""
    errors: dict[Download, TransferError] = {}
    if not downloads:
        return errors
    session, executor, consecutive_failure_count = TransferSession(), ThreadPoolExecutor(WORKER_COUNT), 0
    try:
        download_by_future = {executor.submit(fetch_file, download, session): download for download in downloads}
        for future in show_progress(
            as_completed(download_by_future), progress_title, unit="file", total=len(downloads)
        ):
            try:
                future.result()
                consecutive_failure_count = 0
            except RemoteFileNotFoundError as error:
                errors[download_by_future[future]] = error
            except TransferError as error:
                errors[download_by_future[future]] = error
                if (consecutive_failure_count := consecutive_failure_count + 1) == MAX_CONSECUTIVE_FAILURES:
                    raise ServerUnreachableError(
                        f"{consecutive_failure_count} consecutive downloads failed. "
                        f"Last error: {download_by_future[future].url}: {error}."
                    ) from error
    finally:
        session.stop_event.set()
        executor.shutdown(cancel_futures=True)
    return errors


class _RemoteFile(AbstractBufferedFile):
    """A buffered file that reads through a `TransferSession`.

    fsspec's HTTP client is not used, because it ignores the Hub client's proxy settings and does not retry HTTP 429.
    """

    def __init__(self, url: str, session: TransferSession) -> None:
        self.url, self.session, self.size = url, session, 1
        self._fetch_range(0, 1)  # sets `self.size` from the Content-Range header
        super().__init__(None, url, block_size=ARCHIVE_BLOCK_SIZE, size=self.size)

    def _fetch_range(self, start: int, end: int) -> bytes:
        byte_range, buffer = range(start, min(end, self.size)), io.BytesIO()

        def request_range() -> None:
            if (file_size := self.session.append_response(self.url, buffer, byte_range)) is None:
                raise RangesUnsupportedError
            if buffer.tell() != len(byte_range):
                raise TransferError(f"a range request returned {buffer.tell():,} bytes, expected {len(byte_range):,}")
            self.size = file_size

        if byte_range:
            self.session.retry_transfer(self.url, request_range, buffer.tell)
        return buffer.getvalue()

    def __del__(self) -> None:
        """Skip fsspec's finalizer, which raises if `__init__` failed. There are no resources to release."""


def extract_member(archive: Path | _RemoteFile, member_name: str, download: Download) -> None:
    """Extract a member of `archive` to `download.path`. zipfile verifies its checksum."""
    download.path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with (
            zipfile.ZipFile(archive) as zip_file,
            zip_file.open(member_name) as member_file,
            download.partial_path.open("wb") as output_file,
        ):
            shutil.copyfileobj(member_file, output_file)
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError) as error:
        raise InvalidContentError(f"the content is not a complete zip archive that contains {member_name}") from error
    download.validate_and_rename()


def fetch_member(member_name: str, download: Download, session: TransferSession) -> None:
    """Extract a member of the archive at `download.url`, requesting only the byte ranges that are needed."""
    try:
        extract_member(_RemoteFile(download.url, session), member_name, download)
    except RangesUnsupportedError:
        log_message(f"The server does not support range requests for {download.url}. Downloading the entire archive.")
        archive_download = Download(
            download.url, download.path.with_suffix(".zip"), lambda path: extract_member(path, member_name, download)
        )
        fetch_file(archive_download, session)
        archive_download.path.unlink()
