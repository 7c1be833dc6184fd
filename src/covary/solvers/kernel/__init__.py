"""Ridge CCA of views that are represented by their kernels, or by those kernels' features."""
