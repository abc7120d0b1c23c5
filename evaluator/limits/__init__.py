"""Enforce the instance's CPU, memory and GPU limits, isolate agents, and clean up processes."""
