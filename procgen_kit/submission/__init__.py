"""Check a commit, and submit it with a tag."""
