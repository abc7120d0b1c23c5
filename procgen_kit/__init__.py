"""Train and roll out agents on Procgen. docs/reference.md lists the public names."""
