"""The methods and verdicts of a report, as text."""
