"""CCA on EEG, MEG and other recordings: artefacts, responses to a stimulus, and coupling."""

from covary.signals.causality.granger import GrangerResult, canonical_granger
from covary.signals.cleaning.bss import BSSCCA
from covary.signals.cleaning.changes import Changes
from covary.signals.cleaning.reference import ReferenceCleaner
from covary.signals.lagged import LaggedCCA, TrialsResult
from covary.signals.windowed import WindowedResult, windowed_cca

__all__ = [
    "BSSCCA",
    "Changes",
    "GrangerResult",
    "LaggedCCA",
    "ReferenceCleaner",
    "TrialsResult",
    "WindowedResult",
    "canonical_granger",
    "windowed_cca",
]
