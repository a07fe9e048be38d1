"""Select the library adapter for a model or a checkpoint. Each library is imported only when it is needed."""

from typing import Literal

from harness.backbones.module_types import is_timm, is_transformers
from harness.backbones.options import ParsedOptions
from harness.stored_strings import Library

from .adapter import CheckpointLibraryAdapter, LibraryAdapter
from .torch_adapter import TorchAdapter


def get_library_adapter(
    library: Literal[Library.TIMM, Library.TRANSFORMERS], options: ParsedOptions = ParsedOptions()
) -> CheckpointLibraryAdapter:
    if library == Library.TIMM:
        from .timm_adapter import TimmAdapter

        return TimmAdapter(options)
    from .transformers_adapter import TransformersAdapter

    return TransformersAdapter(options)


def infer_library_adapter(model: object, options: ParsedOptions = ParsedOptions()) -> LibraryAdapter:
    if is_transformers(model) or is_timm(model):
        return get_library_adapter(Library.TRANSFORMERS if is_transformers(model) else Library.TIMM, options)
    return TorchAdapter(options, get_inner_adapter=lambda inner_model: infer_library_adapter(inner_model, options))
