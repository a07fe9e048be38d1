"""Load a state dict into a module, and detect missing, unexpected and mismatched backbone keys."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from harness.errors import BackboneError, is_out_of_memory
from harness.runtime.interception import TorchFunctionInterceptor

from .weight_file import StateDict, remove_wrapper_segments

HEAD_KEY_PATTERN = re.compile(
    r"(\w*_)?(heads?|classifier|fc|pooler|predictor|projector|decoder|attn_pool)(_\w+)?(\.|$)"
)
# Prefixes that identify a key as part of a backbone, even if the architecture has no module of that name.
BACKBONE_KEY_PATTERN = re.compile(
    r"((cls|dist|reg|register|storage)_tokens?|pos_embed|patch_embed|rel_pos_bias|stem|blocks|stages|layers?\d*"
    r"|norm(_pre)?|layernorm|ln_(pre|post))(\.|$)"
)
# Keys that are neither required in a file nor reported as unexpected or unused.
IGNORED_KEY_PATTERN = re.compile(
    r"(^|\.)(mask_token|num_batches_tracked|position_ids|relative_position_index|attn_mask|periods)$"
)
POSITION_EMBEDDING_PATTERN = re.compile(
    r"(^|\.)(pos_embed|position_embeddings|position_embedding\.weight|positional_embedding)$"
)


KeyConverter = Callable[[StateDict], StateDict]  # renames keys, and retains those for which it has no new name


def skip_random_initialization() -> TorchFunctionInterceptor:
    """Return a context manager that initializes parameters with zeros. Random values dominate model construction time.

    Unlike on the meta device, buffers that no file contains are computed as usual.
    """

    def handle_call(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if getattr(func, "__name__", "") in ("uniform_", "normal_", "kaiming_uniform_", "erfinv_"):
            tensor = args[0] if args else kwargs.get("tensor")
            if isinstance(tensor, nn.Parameter):
                tensor.data.zero_()
                return tensor
        return func(*args, **kwargs)

    return TorchFunctionInterceptor(handle_call)


class StateDictLoader:
    """Converts a state dict's keys to those of `module`, and copies the tensors into it."""

    def __init__(self, module: nn.Module, converters: list[KeyConverter]) -> None:
        self.module, self.tensors, self._converters = module, remove_wrapper_segments(module.state_dict()), converters
        self.required_keys = {
            key for key in self.tensors if not HEAD_KEY_PATTERN.match(key) and not IGNORED_KEY_PATTERN.search(key)
        }

    def count_matches(self, state: StateDict) -> int:
        return self._score_state(self._convert_keys(state))[0]

    def _convert_keys(self, state: StateDict) -> StateDict:
        """Return `state` or the output of one of the key converters, whichever matches the module best."""
        best_state = state
        for converter in self._converters:
            if self._score_state(best_state) == (len(self.required_keys), len(self.required_keys), 0):  # perfect match
                break
            try:
                converted_state = converter(state)
            except Exception as error:  # converters raise arbitrary exceptions on key formats that they do not support
                if is_out_of_memory(error):
                    raise
            else:
                best_state = max(best_state, converted_state, key=self._score_state)
        return best_state

    def load_state(self, state: StateDict) -> tuple[tuple[str, ...], list[str]]:
        """Load `state`, and return the missing keys (required ones first) and the unused keys of `state`.

        The weights of the missing keys are set to NaN.
        """
        _validate_rotary_periods(self.module, state)
        if quantized_keys := [
            key
            for key, tensor in state.items()
            if key.endswith("weight")
            and tensor.itemsize == 1
            and not (key in self.tensors and self.tensors[key].itemsize == 1)
        ]:
            raise BackboneError(
                f"{quantized_keys[0]} has the dtype {state[quantized_keys[0]].dtype}, so it is quantized and its scale "
                "is stored elsewhere. Save dequantized weights."
            )
        state = self._convert_keys(state)
        loadable_keys = {
            key for key in self.tensors if key in state and _has_matching_shape(state[key], self.tensors[key])
        }
        if mismatched_keys := sorted(self.required_keys & state.keys() - loadable_keys):
            key = mismatched_keys[0]
            raise BackboneError(
                f"{len(mismatched_keys)} keys have mismatched shapes. For example, {key} is "
                f"{tuple(state[key].shape)} in the file and {tuple(self.tensors[key].shape)} in the architecture."
            )
        if unexpected_keys := self._find_unexpected_keys(state):
            raise BackboneError(
                f"The file has {len(unexpected_keys)} unexpected backbone keys, including "
                f"{', '.join(unexpected_keys[:3])}. Pass the architecture that it was trained with as the model."
            )
        # Fill before copying, because a missing weight may be tied to one that is loaded.
        missing_keys = fill_weights_with_nan(self.tensors, self.tensors.keys() - loadable_keys)
        for key in loadable_keys:
            self.tensors[key].copy_(state[key].reshape(self.tensors[key].shape))
        unused_keys = [key for key in state if key not in loadable_keys and not IGNORED_KEY_PATTERN.search(key)]
        return tuple(sorted(missing_keys, key=lambda key: key not in self.required_keys)), unused_keys

    def _score_state(self, state: StateDict) -> tuple[int, int, int]:
        """Return a sort key: the counts of matching tensors and of shared keys, and minus that of unexpected keys.

        A position embedding matches at any size, because the architecture is then rebuilt for that size.
        """
        shared_keys = self.required_keys & state.keys()
        match_count = sum(
            _has_matching_shape(state[key], self.tensors[key]) or bool(POSITION_EMBEDDING_PATTERN.search(key))
            for key in shared_keys
        )
        return match_count, len(shared_keys), -len(self._find_unexpected_keys(state))

    def _find_unexpected_keys(self, state: StateDict) -> list[str]:
        required_prefixes = {key.split(".")[0] for key in self.required_keys}
        module_keys = self.tensors.keys() | dict(self.module.named_buffers()).keys()
        unknown_keys = (key for key in state if key not in module_keys and not IGNORED_KEY_PATTERN.search(key))
        return sorted(
            key for key in unknown_keys if key.split(".")[0] in required_prefixes or BACKBONE_KEY_PATTERN.match(key)
        )


def fill_weights_with_nan(state: StateDict, keys: Iterable[str]) -> tuple[str, ...]:
    """Set the floating-point weights among `keys` to NaN, so that any use is detected, and return their keys."""
    filled_keys = sorted(key for key in keys if key in state and state[key].is_floating_point())
    for key in filled_keys:
        state[key].fill_(torch.nan)
    return tuple(filled_keys)


def infer_trained_image_size(module: nn.Module, module_size: Any, state: StateDict) -> int | None:
    """Return the image side that `state` was trained at, or None if it is unknown or equals `module_size`.

    Rebuilding the module at that side avoids resampling the position embeddings twice, which would blur them.
    """
    module_side, trained_side = _infer_grid_side(module.state_dict()), _infer_grid_side(state)
    if not module_side or not trained_side or not module_size or module_side == trained_side:
        return None
    return int((module_size if isinstance(module_size, int) else module_size[-1]) // module_side * trained_side)


def _infer_grid_side(state: StateDict) -> int | None:
    """Return the side of the position embedding's square grid. Any remaining rows belong to class tokens."""
    keys = [key for key, tensor in state.items() if POSITION_EMBEDDING_PATTERN.search(key) and tensor.ndim in (2, 3)]
    vision_keys = [key for key in keys if key.startswith("visual.")] or keys
    return int(state[vision_keys[0]].shape[-2] ** 0.5) if len(vision_keys) == 1 else None


def validate_square_grid(state: StateDict) -> None:
    """Raise if a position embedding was trained on a grid that is not square, but has a square's cell count.

    The evidence is that a trained table is smooth: an entry is most similar to the one that is a row further on.
    """
    for key, table in state.items():
        if (
            POSITION_EMBEDDING_PATTERN.search(key)
            and table.ndim in (2, 3)
            and (side := int(table.shape[-2] ** 0.5)) > 3
        ):
            cells = table.flatten(0, -2)[-(side**2) :].float()
            cells = nn.functional.normalize(cells - cells.mean(0), dim=1)
            widths = [width for width in range(side // 2, 4 * side + 1) if side**2 % width == 0 and width < side**2]
            similarities = {width: float((cells[width:] * cells[:-width]).sum(1).mean()) for width in widths}
            if 1 - similarities[width := max(widths, key=similarities.__getitem__)] < 0.7 * (1 - similarities[side]):
                raise BackboneError(
                    f"The entries of {key} form a {side**2 // width} × {width} grid, but the architecture's is square. "
                    "Pass a live module that was built for that input size as the model."
                )


def _has_matching_shape(x: Tensor, y: Tensor) -> bool:
    return [size for size in x.shape if size != 1] == [size for size in y.shape if size != 1]


def _validate_rotary_periods(module: nn.Module, state: StateDict) -> None:
    """Compare the rotary periods that DINOv3 saves with those that timm and transformers compute from the config."""
    if (saved_periods := state.get("rope_embed.periods")) is None or "rope_embed.periods" in module.state_dict():
        return
    buffers = {key.split(".")[-1]: tensor for key, tensor in module.named_buffers()}
    module_periods = 1 / buffers["inv_freq"] if "inv_freq" in buffers else buffers.get("periods")
    if (
        module_periods is None
        or module_periods.shape != saved_periods.shape
        or not torch.allclose(module_periods.cpu().float(), saved_periods.float(), rtol=0.01)
    ):
        raise BackboneError(
            "The file's rotary embedding periods (rope_embed.periods) differ from the architecture's. The file has "
            f"{saved_periods.numel()} periods up to {saved_periods.max():.3g}, and the architecture has "
            + ("none" if module_periods is None else f"{module_periods.numel()} up to {module_periods.max():.3g}")
            + ". Pass the architecture that the file was trained with as `model`."
        )
