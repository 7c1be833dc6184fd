"""The estimators that remove artefacts from a recording, and a summary of their effect."""
