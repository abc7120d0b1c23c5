"""Enforce the rules' CPU, memory and GPU limits, isolate agents, and clean up processes."""
