"""Sweeps on AWS Batch."""
