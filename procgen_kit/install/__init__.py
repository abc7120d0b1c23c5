"""Set-up and `init`. Set-up runs before anything is installed, so it uses the standard library."""
