"""Relate views between subjects, within subjects, or by change, from repeated visits."""
