"""Select the part (key prefix) of a weight file that contains the backbone, such as the teacher or the EMA weights."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch

from harness.errors import BackboneError

from .weight_file import StateDict

TOP_LEVEL = "."  # the name of the part that has no prefix
MIN_MATCH_FRACTION = 0.9  # of the highest match count
# A part that has precedence needs only this fraction, so that an incomplete teacher raises an error instead of being
# silently replaced by the student.
MIN_PREFERRED_MATCH_FRACTION = 0.25


@dataclass(frozen=True)
class Part:
    name: str
    state: StateDict  # the keys do not include the prefix
    match_count: int  # the number of the architecture's required keys that `state` matches


def find_matching_parts(
    tensors: StateDict, required_key_count: int, count_matches: Callable[[StateDict], int]
) -> list[Part]:
    """Return the parts of `tensors` that best match an architecture with `required_key_count` keys."""
    states_by_prefix: dict[str, StateDict] = defaultdict(dict, {TOP_LEVEL: tensors})
    for key, tensor in tensors.items():
        for separator in re.finditer(r"(?<=.)\.", key):
            states_by_prefix[key[: separator.start()]][key[separator.end() :]] = tensor
    large_states = {
        name: state
        for name, state in states_by_prefix.items()
        if len(state) >= min(required_key_count, len(tensors)) / 4
    }
    # SigLIP's text tower has the same keys and shapes as the blocks of its vision tower.
    candidates = [
        Part(name, state, count_matches(state))
        for name, state in large_states.items()
        if "text" not in _split_words(name)
    ]
    min_match_count = max(1, MIN_MATCH_FRACTION * max(part.match_count for part in candidates))
    parts = {part.name: part for part in candidates if part.match_count >= min_match_count}

    # Key converters strip some prefixes themselves, so the same weights can match at two nesting depths.
    for outer_name in sorted(parts, key=len, reverse=True):
        prefix = "" if outer_name == TOP_LEVEL else f"{outer_name}."
        inner_names = [name for name in parts if name != outer_name and name.startswith(prefix)]
        if outer_name not in parts or not inner_names:
            continue
        inner_prefixes = tuple(f"{name.removeprefix(prefix)}." for name in inner_names)
        outer_state = {
            key: tensor for key, tensor in parts[outer_name].state.items() if not key.startswith(inner_prefixes)
        }
        if (match_count := count_matches(outer_state)) >= min_match_count:
            parts[outer_name] = Part(outer_name, outer_state, match_count)
        elif any(parts[name].match_count >= parts[outer_name].match_count for name in inner_names):
            del parts[outer_name]
        else:
            parts = {name: part for name, part in parts.items() if name not in inner_names}
    max_priority = max((_get_priority(name, tensors) for name in parts), default=())
    return [
        *parts.values(),
        *(
            part
            for part in candidates
            if parts and _get_priority(part.name, tensors) > max_priority and part.name not in parts
            if min_match_count > part.match_count >= MIN_PREFERRED_MATCH_FRACTION * min_match_count
        ),
    ]


def select_part(parts: list[Part], requested_name: str | None, tensors: StateDict) -> Part:
    if requested_name is not None:
        requested_parts = (
            [part for part in parts if part.name == requested_name]
            or [part for part in parts if part.name.startswith(f"{requested_name}.")]
            or [part for part in parts if f".{requested_name}." in f".{part.name}."]
        )
        if not requested_parts:
            raise BackboneError(
                f"--part (part=) is {requested_name!r}, but the parts of the file that match the architecture are "
                f"{format_part_names(parts)}."
            )
        parts = requested_parts
    max_priority = max(_get_priority(part.name, tensors) for part in parts)
    selected_part, *tied_parts = (part for part in parts if _get_priority(part.name, tensors) == max_priority)
    if not all(_is_state_equal(selected_part.state, tied_part.state) for tied_part in tied_parts):
        raise BackboneError(
            "Several parts of the --weights (weights=) file match the architecture: "
            f"{format_part_names([selected_part, *tied_parts])}. Select one with --part (part=)."
        )
    return selected_part


def format_part_names(parts: list[Part]) -> str:
    return ", ".join(repr(part.name) for part in parts)


def _get_priority(name: str, tensors: StateDict) -> tuple[bool, bool, bool, int]:
    """Return a sort key that is highest for the part that each training method's authors evaluate."""
    name = name.lower()
    return (
        bool(re.search(r"online_(encoder|net)", name)),  # BYOL, which also has a target_encoder
        bool(re.search(r"teacher|target_encoder", name)),  # DINO, iBOT, I-JEPA
        not re.search(r"student|momentum|encoder_k\b|current_model_state", name),  # MoCo; Lightning's weight averaging
        # mmengine's EMAHook swaps the weights before it saves them, so its ema_state_dict has the raw ones.
        _split_words(name).count("ema") * (-1 if "ema_state_dict.steps" in tensors else 1),
    )


def _split_words(name: str) -> list[str]:
    return re.split(r"[._]", name)


def _is_state_equal(state: StateDict, other_state: StateDict) -> bool:
    return state.keys() == other_state.keys() and all(torch.equal(state[key], other_state[key]) for key in state)
