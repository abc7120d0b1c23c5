"""Hyperparameter sweeps. A trial is one choice of hyperparameters, run on every game and seed."""
