"""Significance tests and out-of-sample checks. Each public function has a result class."""
