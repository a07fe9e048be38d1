"""Intercept the torch calls of a forward pass, and end a pass early."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from torch.overrides import TorchFunctionMode

# Receives a torch function, its arguments and its keyword arguments. It makes the call and returns the result.
CallHandler = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class TorchFunctionInterceptor(TorchFunctionMode):
    """A context manager that routes every torch call through `handle_call`."""

    def __init__(self, handle_call: CallHandler) -> None:
        super().__init__()
        self._handle_call = handle_call

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self._handle_call(func, args, kwargs or {})


class StopForward(BaseException):
    """Aborts a forward pass. It is not an `Exception`, so a model's own `except Exception` does not catch it."""


@contextmanager
def enable_early_stop() -> Iterator[Callable[[], NoReturn]]:
    """Yield a function that exits this block. When blocks nest, each catches only the stop that it issued."""
    token = object()

    def stop_forward() -> NoReturn:
        raise StopForward(token)

    try:
        yield stop_forward
    except StopForward as stop:
        if stop.args[0] is not token:
            raise
