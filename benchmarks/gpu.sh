#!/usr/bin/env bash
# On a machine with a GPU: the CUDA tests, then the benchmark, which is given the arguments.
# With PYTHON set, that Python is used as it is, and nothing is installed for the kit.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ -z ${PYTHON:-} ]]; then
  ./run.sh --setup test
  PYTHON=${PROCGEN_KIT_VENV:-.venv}/bin/python
fi
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}

"$PYTHON" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU.")'
"$PYTHON" -m pytest -o addopts=--import-mode=importlib tests/learning/test_cuda.py
"$PYTHON" benchmarks/training.py --batches 5 \
  --vary config.cuda_graphs=true --vary config.overlap_sampling=true --vary config.precision=fp32 "$@"
