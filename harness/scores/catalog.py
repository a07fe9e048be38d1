"""The registry of scores, and lookup by name or title."""

import re
from collections.abc import Collection, Iterable
from importlib import import_module
from typing import NoReturn

from harness.data.study_models import PUBLISHED_SOURCES
from harness.errors import HarnessError

from .score import Score

# Each name is a module in this package that defines SCORE. Tables show the scores in this order.
SCORE_NAMES = [
    "object_centricity_study",
    "grouping_accuracy",
    "rt_alignment_trialwise",
    "object_centricity_matched",
    "grouping_accuracy_cv",
    "rt_alignment_within",
    "object_centricity",
    "rt_alignment",
    "rt_alignment_spread",
    "rt_alignment_context",
]
# Names that select several scores.
SCORE_SETS = {
    "study": tuple(PUBLISHED_SOURCES),
    "controlled": ("object_centricity_matched", "grouping_accuracy_cv", "rt_alignment_within"),
}

# The scores whose predicted reaction times the signature and the score correlation can use. The default is first.
RT_PREDICTION_SCORES = ("rt_alignment", "rt_alignment_spread", "rt_alignment_context")


def list_scores() -> list[Score]:
    return [get_score(name) for name in SCORE_NAMES]


def is_known_score(name: str) -> bool:
    return name in SCORE_NAMES


def get_score(name: str) -> Score:
    """Return the registered score, or a placeholder for an unknown `name`, which a stored result may contain."""
    if name in SCORE_NAMES:
        return import_module(f".{name}", __package__).SCORE
    return Score(
        name, name, "a score that this version of two-dot-grouping does not know", lambda _: _raise_unknown_score(name)
    )


def sort_score_names(names: Iterable[str]) -> list[str]:
    return sorted(
        set(names), key=lambda name: (SCORE_NAMES.index(name) if name in SCORE_NAMES else len(SCORE_NAMES), name)
    )


def find_scores(
    queries: str | Iterable[str], extra_names: Iterable[str] = (), excluded_from_sets: Collection[str] = ()
) -> list[Score]:
    """Look up scores by name, title or set, ignoring case and punctuation. A query may be a comma-separated list.

    `extra_names` lists score names to accept in addition to `SCORE_NAMES`. A score in `excluded_from_sets` is returned
    only if it is requested by its own name or title.
    """
    available_scores = [get_score(name) for name in sort_score_names([*SCORE_NAMES, *extra_names])]
    names_by_alias = {
        set_name: [name for name in names if name not in excluded_from_sets] for set_name, names in SCORE_SETS.items()
    } | {_normalize_alias(alias): [score.name] for score in available_scores for alias in (score.name, score.title)}
    matched_names = []
    for query in [queries] if isinstance(queries, str) else queries:
        parts = [part for part in str(query).split(",") if part.strip()]
        while parts:  # a title may contain one comma, so try two parts before one
            part_count = 2 if _normalize_alias("".join(parts[:2])) in names_by_alias else 1
            if (names := names_by_alias.get(_normalize_alias("".join(parts[:part_count])))) is None:
                raise HarnessError(
                    f"Unknown score {parts[0].strip()!r}. The available scores are "
                    f"{', '.join(score.name for score in available_scores)}, and the sets {' and '.join(SCORE_SETS)}."
                )
            matched_names += names
            del parts[:part_count]
    if not matched_names:
        raise HarnessError(f"The list of scores is empty. Pass at least one of {', '.join(SCORE_NAMES)}.")
    return [get_score(name) for name in sort_score_names(matched_names)]


def find_rt_score(query: str) -> Score:
    """Look up exactly one score that predicts reaction times."""
    score, *extra_scores = find_scores(query)
    if extra_scores or not score.unit:  # only a score that predicts reaction times has a unit
        raise HarnessError(
            "--score (score=) must be one score that predicts reaction times, such as "
            f"{', '.join(RT_PREDICTION_SCORES)}, not {query!r}."
        )
    return score


def _normalize_alias(alias: str) -> str:
    return re.sub(r"[\W_]", "", alias.lower())


def _raise_unknown_score(name: str) -> NoReturn:
    raise HarnessError(
        f"This version of two-dot-grouping cannot compute the score {name!r}. Upgrade it, or use one of "
        f"{', '.join(SCORE_NAMES)}."
    )
