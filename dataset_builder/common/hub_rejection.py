"""Extract the HTTP status and the server's message from a failed Hub request."""

from collections.abc import Iterator
from dataclasses import dataclass
from http.client import responses


@dataclass(frozen=True)
class HubRejection:
    status_code: int
    reason: str  # the server's message on one line, or empty if it sent none

    def __str__(self) -> str:
        return f"HTTP {self.status_code}: {self.reason or responses.get(self.status_code, 'no reason given')}"


def iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and its `__cause__` chain, because libraries wrap the Hub's exceptions in other types."""
    while error is not None:
        yield error
        error = error.__cause__


def find_hub_rejection(error: BaseException) -> HubRejection | None:
    from huggingface_hub.errors import HfHubHTTPError  # slow to import, and needed only after a failure

    for cause in iter_causes(error):
        if isinstance(cause, HfHubHTTPError):
            return HubRejection(cause.response.status_code, " ".join((cause.server_message or "").split()).rstrip("."))
    return None
