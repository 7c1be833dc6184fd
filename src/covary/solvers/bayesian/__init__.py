"""The variational solver of Bayesian CCA."""
