"""Find how measurements of the same people vary together, and whether it will replicate."""

from lazy_loader import attach_stub

from covary.core.version import __version__ as __version__

# Names load on first use, so that `covary --help` does not import the numerical stack.
__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
