#!/usr/bin/env bash
# The judge's Python already has torch and the other libraries that Stable-Baselines3 imports, so
# set-up adds only that package. To choose your own versions, create a virtualenv there instead.
set -e
if [[ $1 != --setup ]]; then
  PYTHONPATH=$PROCGEN_KIT_VENV:$PYTHONPATH exec "$PROCGEN_KIT_PYTHON" sb3_agent.py "$1"
elif [[ ! -e $PROCGEN_KIT_VENV/installed ]]; then
  "$PROCGEN_KIT_PYTHON" -m pip install --quiet --no-deps --upgrade \
    --target "$PROCGEN_KIT_VENV" --requirement requirements.txt
  touch "$PROCGEN_KIT_VENV/installed"
fi
