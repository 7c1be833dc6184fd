"""Penalised block coordinate ascent, the solver of all sparse estimators.

Weights have the shape (problems, visits, starts, features). Problems are data sets, such as
permutations. Starts are initial points or penalty levels for the same data. Visits are coupled only
by the penalties. An array that is equal for all problems or all visits has length 1 on that axis.
The arrays may be on any device, except with groups, graphs and fusion, which require NumPy.
"""
