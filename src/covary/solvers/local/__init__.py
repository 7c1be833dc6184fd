"""Locally constrained CCA: the best weights in a cone, for every voxel."""
