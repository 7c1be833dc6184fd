"""The preprocessing pipeline: ranks, confound regression, scaling and PCA, fitted on training
rows.
"""
