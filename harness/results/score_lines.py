"""The lines in which a printed result lists its scores."""

from collections.abc import Iterator

from harness.data.split import CONDITIONS, LABELS
from harness.data.study_models import STUDY_MODELS, compute_study_rank
from harness.scores.bootstrap import Estimate
from harness.scores.catalog import SCORE_SETS, get_score

DETAIL_TEMPLATES = {
    "label_baseline": "label alone {:z.2f}",
    "position_baseline": "position alone {:z.2f}",
    "image_baseline": "image alone {:z.2f}",
    "second_object": "against the second object {:.3f}",
    "within": "within conditions {:z.2f}",
    "unreached": "never arrives on {:.0%}",
}
CEILING_TEMPLATES = {
    "spearman": "Spearman {:z.3f}",
    "noise_ceiling": "ceiling {:.3f}",
    "spearman_over_sqrt_ceiling": "Spearman/sqrt(ceiling) {:z.2f}",
}
GROUP_TEMPLATES = [{name: f"{name} {{:z.2f}}" for name in names} for names in (LABELS, CONDITIONS)]
SCORES_WITH_GROUPS = ("rt_alignment_within", "rt_alignment_spread")  # the others' groups are only in `details`


def format_score_lines(scores: dict[str, Estimate], study_ranks: dict[str, int], trial_count: int) -> list[str]:
    """List the scores that compare with the study's table, then the controlled scores, and then the others."""
    controlled_names = [name for name in scores if name in SCORE_SETS["controlled"]]
    other_names = [name for name in scores if name not in study_ranks and name not in controlled_names]
    names_by_heading = {
        "With the study's definitions, which compare with its table:": list(study_ranks),
        "Our controlled scores, which do not compare with that table:": controlled_names,
        "Other scores, which do not compare with it:": other_names,
    }
    if not study_ranks:  # the study's scores then lead without a heading
        names_by_heading = {"": list(scores)}
    name_width = max(map(len, ["score", *scores]))
    lines = [f"{'score':{name_width}}  value [95% interval]"]
    for heading, names in names_by_heading.items():
        lines += [heading] if heading and names else []
        for name in names:
            first_line, *other_lines = _iter_lines(name, scores[name], study_ranks.get(name), trial_count)
            lines.append(f"{name:{name_width}}  {first_line}".rstrip())
            lines += [f"{'':{name_width}}  {line}" for line in other_lines if line]
    return [*lines, *filter(None, (get_score(name).caution for name in scores))]


def _iter_lines(score_name: str, estimate: Estimate, study_rank: int | None, trial_count: int) -> Iterator[str]:
    used_count = estimate.details.get("trials", trial_count)
    count_texts = [f"on {used_count:,.0f} trials"] if used_count < trial_count else []
    details_text = ", ".join([*count_texts, *_format_details(estimate, DETAIL_TEMPLATES)])
    yield f"{get_score(score_name).format_value(estimate):23}  {details_text}"
    if study_rank:
        best_rank, worst_rank = (compute_study_rank(score_name, bound) for bound in (estimate.high, estimate.low))
        range_text = "" if best_rank == worst_rank else f" ({best_rank} to {worst_rank} within the interval)"
        yield f"rank {study_rank} of {len(STUDY_MODELS) + 1} among the study's nine{range_text}"
    for templates in [CEILING_TEMPLATES, *(GROUP_TEMPLATES if score_name in SCORES_WITH_GROUPS else ())]:
        yield ", ".join(_format_details(estimate, templates))


def _format_details(estimate: Estimate, templates: dict[str, str]) -> list[str]:
    return [template.format(estimate.details[key]) for key, template in templates.items() if key in estimate.details]
