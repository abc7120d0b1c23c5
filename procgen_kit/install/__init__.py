"""`run.sh --setup` and `init`. Set-up runs before any install, so use only the standard library."""
