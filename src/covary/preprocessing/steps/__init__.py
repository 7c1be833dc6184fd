"""The preprocessing steps that read rows: filters, ranks, imputation and reductions."""
