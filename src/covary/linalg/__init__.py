"""Linear algebra on tables and their second moments, for any array-API library.

Arrays may have leading batch axes, so one fit and a batch of resamples run the same code.
"""
