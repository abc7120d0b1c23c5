#!/usr/bin/env bash
# Run the CUDA tests, the recipes and the training benchmark, which receives any arguments.
# If PYTHON is set, that interpreter is used and the kit's dependencies are not installed.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ -z ${PYTHON:-} ]]; then
  ./run.sh --setup test
  PYTHON=${PROCGEN_KIT_VENV:-.venv}/bin/python
fi
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}

# Without this check, the tests would pass on the emulated GPU.
"$PYTHON" -c 'from procgen_kit.learning.execution.gpu_check import check_gpus
status = check_gpus("torch")
raise SystemExit(0 if status.usable else status.problem or "There is no GPU.")'
"$PYTHON" -m pytest -o addopts=--import-mode=importlib --all tests/learning/test_cuda.py

# The T4 has no bf16, so on a newer GPU only fp16 shows how a recipe would learn under the rules.
for recipe in cpu attention strong; do
  for precision in auto fp16; do
    "$PYTHON" train.py -f "experiments/$recipe.yaml" --local-dir "outputs/gpu-$precision" --seed 0 \
      --set "config.precision=$precision" --set "stop.timesteps_total=${STEPS:-300000}" \
      --rollout --episodes 200
  done
done

"$PYTHON" benchmarks/training.py --batches 5 \
  --vary config.cuda_graphs=true --vary config.overlap_sampling=true --vary config.precision=fp32 "$@"
