"""Load a file from `torch.save`, without importing or calling any global that the file references.

torch's `weights_only` mode rejects an entire file for one unknown object. Here such an object becomes a `StubObject`.
"""

import pickle
import re
import tarfile
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from harness.errors import BackboneError


class StubObject(dict[Any, Any]):
    """Replaces an object whose class is not on the allowlist, and stores its dict items, arguments and attributes."""

    arguments: tuple[Any, ...] = ()
    attributes: Any = None

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.attributes = state

    def __call__(self, *arguments: Any) -> "StubObject":
        return StubObject(*arguments)

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def append(self, item: Any) -> None:
        pass

    extend = add = append


def _rebuild_numpy_scalar(dtype: Any, buffer: Any = None) -> Any:
    type_code = dtype.arguments[0]
    return np.frombuffer(buffer, type_code).item() if re.fullmatch(r"[iuf][248]", type_code) else StubObject()


ALLOWED_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": lambda text, _encoding: text.encode("latin1"),  # pickle protocol 2 stores bytes this way
    "numpy.core.multiarray.scalar": _rebuild_numpy_scalar,
    "numpy._core.multiarray.scalar": _rebuild_numpy_scalar,
    "torch._utils._rebuild_tensor": torch._utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": lambda *arguments: torch._utils._rebuild_tensor(*arguments[:4]),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda constructor, _tensor_type, arguments, _state: constructor(*arguments),
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Return a new object on every call, so that a file cannot modify an object that outlives the load."""
        if constructor := ALLOWED_CONSTRUCTORS.get(f"{module}.{name}"):
            return lambda *arguments: constructor(*arguments)
        if name == "UntypedStorage":
            return SimpleNamespace(dtype=torch.uint8)
        return type("Unknown", (StubObject,), {})


def load_untrusted_pickle(path: Path) -> Any:
    """Load the file at `path`. Its tensors are memory-mapped if the file format allows it."""
    with path.open("rb") as file:
        is_zip_file = file.read(4) == b"PK\x03\x04"
    if is_zip_file:
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("constants.pkl") for name in archive.namelist()):  # torch.load would execute it
                raise BackboneError(
                    f"{path} is a TorchScript program, which is never executed. Save its state_dict() instead."
                )
    elif tarfile.is_tarfile(path):
        raise BackboneError(
            f"{path} is a tar archive. Extract it, or save its weights again with a current torch.save."
        )
    pickle_module = ModuleType("restricted_pickle")
    vars(pickle_module).update(
        Unpickler=_RestrictedUnpickler, load=lambda file, **options: _RestrictedUnpickler(file, **options).load()
    )
    return torch.load(path, map_location="cpu", pickle_module=pickle_module, weights_only=False, mmap=is_zip_file)
