"""HTTP transfers of a file or a byte range, with retries, resumption and support for rate limits."""

import copy
import email.utils
import io
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO

import tenacity
from huggingface_hub import get_session
from huggingface_hub.utils import httpx  # the Hub client's HTTP library, whose package differs between its releases

from dataset_builder.common.progress import log_message
from dataset_builder.errors import DatasetError

MAX_ATTEMPTS = 5  # consecutive attempts that receive no new bytes
MAX_BUSY_ATTEMPTS = 10  # replaces MAX_ATTEMPTS after HTTP 429 or 503
BACKOFF_S, MAX_BACKOFF_S = 0.5, 30
MAX_RETRY_AFTER_S = 900  # a longer Retry-After delay raises ServerUnreachableError
TIMEOUT = httpx.Timeout(30, connect=10)


class ServerUnreachableError(DatasetError):
    """The server is currently unavailable for all files."""


class TransferError(Exception):
    """One transfer failed. A retry may succeed."""


class RemoteFileNotFoundError(TransferError):
    """The server has no such file. S3 reports this as HTTP 403 to clients that may not list the bucket."""


class InvalidContentError(TransferError):
    """The received content is not the requested file."""


class RangesUnsupportedError(Exception):
    """The server does not support range requests."""


class _ServerBusyError(TransferError):
    """The server responded with HTTP 429 or 503."""


class TransferSession:
    """An HTTP client whose concurrent transfers share one stop event and one Retry-After delay."""

    def __init__(self) -> None:
        try:
            # The copy shares the Hub client's connections, and so its proxies and certificates. Its hooks and
            # credentials are removed below, because they must not be used with other hosts.
            client: Any = copy.copy(get_session())
        except (ImportError, ValueError, OSError, httpx.InvalidURL) as error:
            raise ServerUnreachableError(f"The proxy or certificate settings cannot be used ({error}).") from error
        client.event_hooks, client.auth, client.headers = {}, None, {"Accept-Encoding": "identity"}
        self._client = client
        self.stop_event = threading.Event()
        self._has_connected, self._resume_time, self._lock = False, 0.0, threading.Lock()

    def retry_transfer(self, url: str, transfer: Callable[[], object], count_received_bytes: Callable[[], int]) -> None:
        """Retry `transfer` with exponential backoff. The attempt count resets when the received bytes reach a new high.

        Until the session has received a response, the limit is two attempts.
        """
        max_byte_count, stall_count = count_received_bytes(), 0

        def should_stop(state: tenacity.RetryCallState) -> bool:
            nonlocal max_byte_count, stall_count
            stall_count = 0 if count_received_bytes() > max_byte_count else stall_count + 1
            max_byte_count = max(max_byte_count, count_received_bytes())
            is_busy = state.outcome and isinstance(state.outcome.exception(), _ServerBusyError)
            return self.stop_event.is_set() or stall_count >= (
                MAX_BUSY_ATTEMPTS if is_busy else MAX_ATTEMPTS if self._has_connected else 2
            )

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type((httpx.HTTPError, TransferError))
            & tenacity.retry_if_not_exception_type(RemoteFileNotFoundError),
            stop=should_stop,
            wait=lambda _: min(BACKOFF_S * 2**stall_count, MAX_BACKOFF_S),
            sleep=self.stop_event.wait,  # type: ignore[arg-type]
            reraise=True,
        )
        try:
            retrying(transfer)
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise ServerUnreachableError(f"Cannot reach {httpx.URL(url).host} ({error}).") from error
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise TransferError(str(error) or type(error).__name__) from error

    def append_response(self, url: str, output_file: BinaryIO, byte_range: range | None = None) -> int | None:
        """Request the bytes of the file, or of its `byte_range`, that are missing from `output_file`, and append them.

        Return the size of the remote file, or None if the response does not specify it.
        """
        while (delay_s := self._resume_time - time.monotonic()) > 0 and not self.stop_event.wait(delay_s):
            pass
        offset, headers = output_file.seek(0, io.SEEK_END), {}
        if byte_range:
            headers["Range"] = f"bytes={byte_range.start + offset}-{byte_range[-1]}"
        elif offset:
            headers["Range"] = f"bytes={offset}-"
        with self._client.stream("GET", url, headers=headers, timeout=TIMEOUT, follow_redirects=True) as response:
            self._has_connected, status = True, response.status_code
            if status == 416 and offset and not byte_range:  # the remote file has no bytes after `offset`
                return offset
            if status in (429, 503):
                self._handle_retry_after(response)
                raise _ServerBusyError(f"HTTP {status}")
            if status not in (200, 206):
                raise (RemoteFileNotFoundError if status in (403, 404, 410) else TransferError)(f"HTTP {status}")
            if status == 200:
                if byte_range:
                    raise RangesUnsupportedError
                output_file.seek(0)
                output_file.truncate()
            for chunk in response.iter_bytes():
                if self.stop_event.is_set():
                    raise TransferError("interrupted")
                output_file.write(chunk)
            size_text = response.headers.get("Content-Range", "").rpartition("/")[2]
            return int(size_text) if size_text.isdecimal() else None

    def _handle_retry_after(self, response: httpx.Response) -> None:
        """Postpone all of the session's requests by the delay in the Retry-After header."""
        delay_s = _parse_retry_after(response.headers.get("Retry-After", ""))
        message = f"{response.url.host} is busy (HTTP {response.status_code}) and requests a delay of {delay_s:,.0f} s"
        if delay_s > MAX_RETRY_AFTER_S:
            raise ServerUnreachableError(f"{message}. Run the command again after that delay.")
        with self._lock:
            if delay_s > 0 and self._resume_time <= time.monotonic():
                log_message(f"{message}. Waiting.")
            self._resume_time = max(self._resume_time, time.monotonic() + delay_s)


def _parse_retry_after(header: str) -> float:
    """Return the delay in seconds. `header` is a number of seconds or an HTTP date; any other value gives 0."""
    with suppress(ValueError):
        return (
            int(header) if header.isdecimal() else email.utils.parsedate_to_datetime(header).timestamp() - time.time()
        )
    return 0
