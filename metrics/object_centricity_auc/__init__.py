"""ROC AUC for separating an anchor's object from the rest of the image by each cell's affinity to the anchor."""

from .core import compute
from .features import from_features

__all__ = ["compute", "from_features"]
