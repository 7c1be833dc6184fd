"""The statistics that permutation tests evaluate under null transforms."""
