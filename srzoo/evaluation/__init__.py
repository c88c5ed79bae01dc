"""Scoring of several methods on the same cases, and the files that report the scores."""
