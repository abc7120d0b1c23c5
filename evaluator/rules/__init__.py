"""The competition's rules, as data."""
