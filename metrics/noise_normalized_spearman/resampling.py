"""Bootstrap replicates of the score over images and participants, from the first-order influences of the data."""

import numpy as np
from numpy.typing import NDArray

from .bootstrap import Stream, draw_counts
from .halves import Correlation
from .inputs import Floats


def sum_by_image(values: Floats, image_indices: NDArray[np.intp]) -> Floats:
    order = np.argsort(image_indices, kind="stable")
    return np.add.reduceat(values[order], np.flatnonzero(np.diff(image_indices[order], prepend=-1)))


def resample_influences(influences: Floats, stream: Stream) -> Floats:
    """Return a statistic's change in each bootstrap sample, given the influence of each resampled unit."""
    return (influences - influences.mean()) @ draw_counts(len(influences), stream)[:, 1:]


def estimate_participant_covariance(influences: Floats) -> Floats:
    """Return the covariance that a new sample of participants adds to that of a bootstrap over images.

    `influences` has shape (images, participants, statistics). A bootstrap over images already includes the noise of
    single responses, and one over participants would count it again. So that part is subtracted (Cameron, Gelbach and
    Miller, 2011), and negative eigenvalues are set to 0.
    """
    totals, cells = influences.sum(axis=0), influences.reshape(-1, influences.shape[2])
    totals = totals - totals.mean(axis=0)
    eigenvalues, eigenvectors = np.linalg.eigh(totals.T @ totals - cells.T @ cells)
    return (eigenvectors * eigenvalues.clip(min=0)) @ eigenvectors.T


def resample_score(correlation: Correlation, ceiling: Correlation, image_indices: NDArray[np.intp]) -> Floats:
    """Return the replicates of `correlation / ceiling`, with NaN where a sample's ceiling is not positive."""
    correlations, ceilings = (
        statistic.value + resample_influences(sum_by_image(statistic.trial_influences, image_indices), Stream.IMAGES)
        for statistic in (correlation, ceiling)
    )
    score = correlation.value / ceiling.value
    influences = sum_by_image(correlation.response_influences - score * ceiling.response_influences, image_indices)
    participant_changes = resample_influences(influences.sum(axis=0), Stream.PARTICIPANTS)
    participant_sd = np.sqrt(estimate_participant_covariance(influences[..., None]).item())
    participant_changes *= participant_sd / (participant_changes.std() or 1) / ceiling.value
    return correlations / np.where(ceilings > 0, ceilings, np.nan) + participant_changes
