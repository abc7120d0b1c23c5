"""Train, load and play agents from Python. `procgen_kit` exports the public names."""
