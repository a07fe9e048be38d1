"""Map the classes of the training data to the outputs of a classification head, by name or by WordNet ID."""

import re
from collections import Counter

from timm.data import ImageNetInfo

CRANE_IDS = {"crane": "n02012849", "crane2": "n03126707"}  # the bird and the machine
MACHINE_CRANE_INDEX = 517 - 1000  # from the end, because some heads have a background class first


def match_classes(classes: list[str], head_classes: list[str]) -> list[int] | None:
    """Return the head's output index for each of `classes`, or None if any is missing or ambiguous."""
    if classes == head_classes:
        return list(range(len(classes))) or None
    keys, head_keys = _create_class_keys(classes), _create_class_keys(head_classes)
    head_key_counts = Counter(head_keys)
    if not keys or len(set(keys)) < len(keys) or any(head_key_counts[key] != 1 for key in keys):
        return None
    return [head_keys.index(key) for key in keys]


def _create_class_keys(names: list[str]) -> list[str]:
    """Return each class's WordNet ID if it is known, and otherwise its name in lower case."""
    keys = [match[0] if (match := re.match(r"n\d{8}(?!\d)", name)) else _normalize_name(name) for name in names]
    if not any("," in name for name in names):  # single words are not assumed to be ImageNet's, whose "kite" is a bird
        return keys
    full_names = ImageNetInfo("imagenet-1k").label_descriptions(as_dict=True)  # such as "tench, Tinca tinca"
    # Two classes are named "crane". Either the second is named "crane2", or both have their standard index.
    if "crane2" not in keys and len(keys) >= len(full_names) and keys[MACHINE_CRANE_INDEX] == "crane":
        keys[MACHINE_CRANE_INDEX] = "crane2"
    ids_by_name = {_normalize_name(name): wordnet_id for wordnet_id, name in full_names.items()}
    ids_by_name |= CRANE_IDS if "crane2" in keys else {"crane": "crane"}
    return [ids_by_name.get(key, key) for key in keys]


def _normalize_name(name: str) -> str:
    return name.casefold().replace("_", " ")
