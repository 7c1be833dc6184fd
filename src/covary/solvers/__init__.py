"""Numerical solvers on arrays, independent of pandas, files and scikit-learn."""
