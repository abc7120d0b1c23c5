# `procgen-kit init` copies this folder into a new submission as its tests/, and test_starter.py
# runs the tests there. Its conftest.py would clash with the kit's, which also defines --all.
collect_ignore = ["starter"]
