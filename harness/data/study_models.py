"""The study's nine models and their published values. The study names no checkpoints, so those are this project's."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class PublishedSource:
    description: str
    precision: float  # the maximum difference between a published value and the study's unrounded value


# By the name of the score with the same definition. The paper is arXiv:2603.13994. All values are from 1,020 trials.
PUBLISHED_SOURCES = {
    "object_centricity_study": PublishedSource("the AUC, read from the authors' poster to about ±0.002", 0.002),
    "grouping_accuracy": PublishedSource("the accuracy of Table 1, to 0.1 points", 0.0005),
    "rt_alignment_trialwise": PublishedSource("the RT alignment of Table 3, to 0.01", 0.005),
}
STUDY_PARTICIPANT_COUNT = 72
PUBLISHED_CORRELATION = 0.950  # Spearman's r between AUC and RT alignment over the nine models


@dataclass(frozen=True)
class StudyModel:
    short_name: str
    title: str
    repo: str
    architecture: Literal["ViT", "ConvNeXt"]
    training: Literal["self-supervised", "supervised"]
    values: tuple[float, float, float]  # in the order of `PUBLISHED_SOURCES`
    is_gated: bool = False
    is_checkpoint_uncertain: bool = False  # whether the evidence suggests that the study used another one

    @property
    def published(self) -> dict[str, float]:
        return dict(zip(PUBLISHED_SOURCES, self.values, strict=True))


STUDY_MODELS = (
    StudyModel(
        "dinov3-vitb16",
        "DINOv3 ViT-B",
        "facebook/dinov3-vitb16-pretrain-lvd1689m",
        "ViT",
        "self-supervised",
        (0.895, 0.919, 0.83),
        is_gated=True,
    ),
    StudyModel(
        "dinov2-vitb14",
        "DINOv2 ViT-B",
        "facebook/dinov2-with-registers-base",
        "ViT",
        "self-supervised",
        (0.854, 0.890, 0.77),
    ),
    StudyModel(
        "dinov3-convnext-base",
        "DINOv3 ConvNeXt-B",
        "facebook/dinov3-convnext-base-pretrain-lvd1689m",
        "ConvNeXt",
        "self-supervised",  # distilled from a self-supervised ViT, without labels
        (0.823, 0.867, 0.76),
        is_gated=True,
    ),
    StudyModel(
        "mae-vitb16",
        "MAE ViT-B",
        "facebook/vit-mae-base",
        "ViT",
        "self-supervised",
        (0.814, 0.807, 0.74),
        is_checkpoint_uncertain=True,
    ),
    StudyModel(
        "dino-vitb16", "DINO ViT-B", "timm/vit_base_patch16_224.dino", "ViT", "self-supervised", (0.781, 0.765, 0.71)
    ),
    StudyModel(
        "in21k-vitb16",
        "IN21k ViT-B",
        "timm/deit3_base_patch16_224.fb_in22k_ft_in1k",
        "ViT",
        "supervised",
        (0.791, 0.722, 0.59),
    ),
    StudyModel(
        "in1k-vitb16", "IN1K ViT-B", "timm/deit3_base_patch16_224.fb_in1k", "ViT", "supervised", (0.742, 0.706, 0.59)
    ),
    StudyModel(
        "in21k-convnext-base",
        "IN21k ConvNeXt-B",
        "timm/convnext_base.fb_in22k_ft_in1k",
        "ConvNeXt",
        "supervised",
        (0.728, 0.674, 0.56),
        is_checkpoint_uncertain=True,
    ),
    StudyModel(
        "in1k-convnext-base",
        "IN1K ConvNeXt-B",
        "timm/convnext_base.fb_in1k",
        "ConvNeXt",
        "supervised",
        (0.670, 0.600, 0.47),
    ),
)


def resolve_repo_id(name: str) -> str:
    """Return the Hub ID for a short name, with or without the owner prefix. Return any other `name` unchanged."""
    for model in STUDY_MODELS:
        if name.lower() in (model.short_name, f"{model.repo.split('/')[0]}/{model.short_name}"):
            return model.repo
    return name


def compute_study_rank(score_name: str, value: float) -> int:
    """Return the rank, from 1 to 10, of an added row with `value`. It ties with values within their precision."""
    threshold = value + PUBLISHED_SOURCES[score_name].precision
    return 1 + sum(model.published[score_name] > threshold for model in STUDY_MODELS)
