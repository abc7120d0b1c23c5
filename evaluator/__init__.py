"""The judge: rules, games and scores. It imports no learning library and no submission's code."""

__version__ = "0.1.0"
