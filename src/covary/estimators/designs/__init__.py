"""PLS for designs of groups and conditions."""
