"""The names of null schemes and statistics, which the command line imports without NumPy."""

from typing import Literal

Surrogate = Literal["shift", "phase", "wavelet"]
SpatialScheme = Literal["spin", "moran", "variogram"]
Scheme = Literal["auto", "permute", "flip", Surrogate, SpatialScheme]
ModeStatistic = Literal["auto", "wilks"]
