"""The judge: rules, games and scoring. It imports no ML framework and no submission code."""

__version__ = "0.2.0"
