"""Validate a commit, and submit it to a grader as a git tag."""
