"""CCA under bounds and constraints on the weights."""
