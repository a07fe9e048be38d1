"""The public exception types, and helpers that raise or format them. Each message names the cause."""

import numbers
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from dataset_builder.errors import DatasetError as DatasetError


class HarnessError(Exception):
    """The base class of the harness's errors, except `DatasetError`."""


class BackboneError(HarnessError):
    """A model cannot be loaded, or its features fail validation."""


class Unfinished(HarnessError):
    """The training split could not be fetched or scored.

    Args:
        cause: The underlying error.
        scores: The names of the scores that were not computed.
        result: The result with the test scores.

    Attributes:
        result: The result with the test scores. They remain valid, and are saved unless `out` was None.
    """

    def __init__(self, cause: object, scores: Sequence[str], result: Any) -> None:
        super().__init__(cause, scores, result)
        self.result = result

    def __str__(self) -> str:
        cause, score_names, _ = self.args
        validity_note = "The other scores are valid. " if self.result.scores else ""
        return (
            f"Could not compute {' or '.join(score_names)}. {cause}\n{validity_note}Run the same command to resume, "
            "or add --quick (quick=True) to skip the training split."
        )


class OutOfMemoryError(HarnessError):
    """The device is out of memory."""


def validate_integer(parameter_name: str, value: Any, minimum: int | None = None, maximum: int | None = None) -> int:
    """Return `value`, which may be a NumPy or torch scalar, as an int. Both bounds are inclusive."""
    scalar = value.item() if getattr(value, "ndim", None) == 0 else value
    is_integer = isinstance(scalar, numbers.Integral) and not isinstance(scalar, bool)
    if is_integer and (minimum is None or scalar >= minimum) and (maximum is None or scalar <= maximum):
        return int(scalar)
    range_text = (
        "" if minimum is None else f" of at least {minimum}" if maximum is None else f" from {minimum} to {maximum}"
    )
    raise HarnessError(f"{parameter_name} must be an integer{range_text}, not {value!r}.")


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message. A line that ends with a colon continues on the next."""
    return next(iter(re.sub(r":\s*\n\s*", ": ", str(error).strip()).splitlines()), type(error).__name__)


def is_out_of_memory(error: BaseException) -> bool:
    # torch has an exception class for CUDA only. The CPU and MPS allocators raise RuntimeError.
    message_fragments = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(fragment in str(error).lower() for fragment in message_fragments)
    )


@contextmanager
def wrap_backbone_errors(context: str) -> Iterator[None]:
    """Re-raise a model's or library's exception as `BackboneError` or `OutOfMemoryError`, prefixed by `context`."""
    try:
        yield
    except HarnessError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise OutOfMemoryError(
                f"{context}: out of memory. Try a smaller --size, --dtype bfloat16 or another --device."
            ) from error
        raise BackboneError(f"{context}: {get_first_line(error)}") from error
