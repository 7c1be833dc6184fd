"""The user's labelled tables: `Views` and everything that has one row per subject."""
