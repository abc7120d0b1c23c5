#!/usr/bin/env bash
# This agent needs only the env client, so it skips setup and uses the judge's Python.
[[ $1 == --setup ]] || exec "$PROCGEN_KIT_PYTHON" agent.py "$1"
