"""Simulated participants and models on a dataset's trials and its pattern of missing responses."""

import copy
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.data.split import Split
from harness.sources.extracted_features import ExtractedFeatures
from harness.sources.reducers import DOT_FEATURES

FloatArray = NDArray[np.float64]

# Log reaction times. The values are moment estimates from the study's 880 trials at hand, rounded.
CONDITION_EFFECTS = np.array([-0.058, -0.013, 0.037, 0.034])
IMAGE_SD, TRIAL_SD = 0.058, 0.066
# The SDs between participants: of the mean, the same-object advantage, the gain on difficulty, and the log noise SD.
INTERCEPT_SD, ADVANTAGE_SD, GAIN_SD, LOG_NOISE_SD = 0.18, 0.054, 0.3, 0.24
NOISE_SD, NOISE_DEGREES_OF_FREEDOM = 0.16, 6  # of a t distribution
CHANNEL_COUNT, SIGNAL_CHANNEL_COUNT = 32, 8


@dataclass(frozen=True)
class Experiment:
    """New images and participants. Models of equal strength that are drawn from one experiment are exchangeable."""

    split: Split
    signal: FloatArray  # (trials, 2, CHANNEL_COUNT): the dots' noise-free features
    separations: FloatArray  # for each image, how distinct its object is

    @classmethod
    def draw(cls, split: Split, rng: np.random.Generator) -> "Experiment":
        assert split.rt_ms is not None
        (trial_count, participant_count), image_count = split.rt_ms.shape, len(split.images)
        image_effects, trial_effects = rng.normal(size=image_count)[split.image_indices], rng.normal(size=trial_count)
        difficulties = IMAGE_SD * image_effects + TRIAL_SD * trial_effects
        intercepts, advantages, gains, log_noises = rng.normal(size=(4, participant_count))
        log_rts = (
            6.75
            + CONDITION_EFFECTS[split.condition_indices, None]
            + INTERCEPT_SD * intercepts
            + ADVANTAGE_SD * np.outer(0.5 - split.labels, advantages)
            + np.outer(difficulties, 1 + GAIN_SD * gains)
            + NOISE_SD * np.exp(LOG_NOISE_SD * log_noises) * rng.standard_t(NOISE_DEGREES_OF_FREEDOM, split.rt_ms.shape)
        )
        signal = np.zeros((trial_count, 2, CHANNEL_COUNT))
        signal[:, 0, 0], signal[:, 1, 0], signal[:, 1, 1] = image_effects, trial_effects, 2 * split.labels - 1
        center_object = rng.normal(size=(image_count, SIGNAL_CHANNEL_COUNT))[split.image_indices]
        other_object = rng.normal(size=(image_count, SIGNAL_CHANNEL_COUNT))[split.image_indices]
        signal[:, 0, -SIGNAL_CHANNEL_COUNT:] = center_object
        signal[:, 1, -SIGNAL_CHANNEL_COUNT:] = np.where(split.labels[:, None], center_object, other_object)
        rt_ms = np.where(np.isnan(split.rt_ms), np.nan, np.exp(log_rts))
        return cls(replace_reaction_times(split, rt_ms), signal, rng.gamma(2, 0.5, image_count))

    def draw_features(self, strength: float, rng: np.random.Generator) -> ExtractedFeatures:
        """Return `strength` times the signal, plus noise for each dot."""
        entries = []
        for image in self.split.images:
            features = np.zeros((len(image.dots), self.signal.shape[2]))
            features[image.trial_dot_indices] = strength * self.signal[image.trial_start : image.trial_stop]
            entries.append({DOT_FEATURES.key: (features + rng.normal(size=features.shape)).astype(np.float32)})
        return ExtractedFeatures(self.split, entries)


def replace_reaction_times(split: Split, rt_ms: FloatArray) -> Split:
    simulated_split = copy.copy(split)
    vars(simulated_split).pop("rt_percentiles", None)
    simulated_split.rt_ms, simulated_split.rt_mean_ms = rt_ms, np.nanmean(rt_ms, axis=1)
    return simulated_split
