"""Figures, tables and a page, from the folders of runs, sweeps and evaluations alone."""
