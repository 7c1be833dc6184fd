"""The names of the corrections over features, which the command line reads without NumPy."""

from typing import Literal

CorrectionName = Literal["max", "fdr", "cluster", "tfce"]

CORRECTION_DESCRIPTIONS: dict[str, str] = {
    "max": "family-wise corrected by step-down max-T",
    "fdr": "corrected for the false discovery rate",
    "cluster": "family-wise corrected by cluster mass",
    "tfce": "family-wise corrected by threshold-free cluster enhancement",
}
SPATIAL_CORRECTIONS = ("cluster", "tfce")
