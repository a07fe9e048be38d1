"""Test split requirements, checked before feature extraction. Each returns None, or the reason that it is unmet."""

import numpy as np

from harness.data.split import Split
from noise_normalized_spearman.halves import MIN_PARTICIPANTS


def describe_missing_masks(split: Split) -> str | None:
    return None if any(center_mask for center_mask, _ in split.masks) else "the dataset has no masks"


def describe_missing_reaction_times(split: Split) -> str | None:
    if split.rt_ms is None:
        return "the dataset has no reaction times"
    if (participant_count := int((~np.isnan(split.rt_ms)).any(axis=0).sum())) < MIN_PARTICIPANTS:
        return f"a noise ceiling needs {MIN_PARTICIPANTS} participants, and the dataset has {participant_count}"
    return None


def describe_missing_label(split: Split) -> str | None:
    return None if np.ptp(split.labels) else 'the dataset needs both "same" and "different" trials'
