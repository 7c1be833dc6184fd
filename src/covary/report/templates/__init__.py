"""The Jinja templates of the reports."""
