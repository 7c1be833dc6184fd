"""Task activation in fMRI, by CCA between each voxel's neighbourhood and the design."""

from covary.fmri.kernel import AdaptiveKernelCCA
from covary.fmri.local import LocalCCA
from covary.fmri.result import ActivationResult

__all__ = ["ActivationResult", "AdaptiveKernelCCA", "LocalCCA"]
