#!/usr/bin/env bash
# This agent needs nothing but the judge's client, so it uses the Python that the judge offers.
[[ $1 == --setup ]] || exec "$PROCGEN_KIT_PYTHON" agent.py "$1"
