"""Sample-size curves and study planning."""
