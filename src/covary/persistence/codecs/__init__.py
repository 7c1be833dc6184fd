"""Convert between fitted estimators and the records of `covary.persistence.schema`."""
