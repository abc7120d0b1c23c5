#!/usr/bin/env bash
# The entry point. It creates its Python environment on first use, so there is nothing to activate.
set -euo pipefail

usage() {
  cat <<'END'
usage: ./run.sh --train [ARGS]             train the experiment
       ./run.sh --rollout [ARGS]           play the latest checkpoint, and print the score
       ./run.sh --train --rollout [ARGS]   train, then roll out
       ./run.sh try [ARGS]                 find out whether an idea beats its baseline on all 16 games
       ./run.sh --evaluate [ARGS]          judge the submission on all 16 games, under the competition's limits
       ./run.sh --test [--all] [ARGS]      run the tests; --all adds the extras and the slow ones
       ./run.sh --setup [EXTRA...]         only install (docs/setup.md lists the extras)
       ./run.sh COMMAND [ARGS]             any procgen-kit command: validate, sweep, report, submit, ...

Add --help after --train, --rollout, --evaluate or a command for its ARGS.

  EXPERIMENT          the experiment's file (default: the one that aicrowd.json names)
  CHECKPOINT          what --rollout plays (default: the experiment's latest)
  EPISODES            how many episodes it plays (default: 5)
  OUTPUTS_DIR         where runs are kept (default: outputs/)
  PROCGEN_KIT_VENV    where the Python environment goes (default: .venv/)
  PROCGEN_KIT_PYTHON  the Python that creates it (default: a supported version, from PATH)
END
}

here=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd -P)
venv=${PROCGEN_KIT_VENV:-$here/.venv}
[[ $venv == /* ]] || venv=$PWD/$venv
python=$venv/bin/python
# Import this folder's code, even if another copy of the kit created the environment.
export PYTHONPATH=$here${PYTHONPATH:+:$PYTHONPATH} PROCGEN_KIT_SUBMISSION=$here
[[ -z ${AICROWD_IS_GRADING:-} ]] || export PROCGEN_KIT_CACHE=$venv  # A judged run's home is empty.
export PYTHONUTF8=1  # Read and write UTF-8, whatever the locale.

suitable_python() {
  local candidate versions
  read -ra versions <"$here/procgen_kit/install/python-versions.txt"  # The newest is first.
  local candidates=(python3 "${versions[@]/#/python}")
  local check='import sys; sys.exit("%d.%d" % sys.version_info[:2] not in sys.argv)'
  [[ -z ${PROCGEN_KIT_PYTHON:-} ]] || candidates=("$PROCGEN_KIT_PYTHON")
  for candidate in "$python" "${candidates[@]}"; do
    if "$candidate" -c "$check" "${versions[@]}" 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "procgen-kit needs Python ${versions[-1]} to ${versions[0]}, and found none among: ${candidates[*]}." >&2
  echo "Install one (sudo apt-get install python3-venv, or uv python install ${versions[0]})," >&2
  echo "and if it is not on PATH, name it in PROCGEN_KIT_PYTHON." >&2
  return 1
}

set_up() {
  local base
  base=$(suitable_python)
  "$base" -P -m procgen_kit.install "$here" "$venv" "$@"
}

case ${1:---help} in
  -h | --help)
    usage
    exit
    ;;
  --setup)
    set_up "${@:2}"
    "$python" -P -m procgen_kit.cli.extras
    # Compile now what each judged run would compile again. Training reports any failure itself.
    "$python" -m compileall -qq "$here/procgen_kit" "$here/evaluator" || true
    kernels='from procgen_kit.learning.execution.kernels.library import load_library; load_library()'
    [[ -z ${AICROWD_IS_GRADING:-} ]] || "$python" -P -c "$kernels" 2>/dev/null || true
    echo "Ready: $venv"
    exit
    ;;
  --test)
    extras=(test)
    [[ " $* " != *" --all "* ]] || extras+=(tensorflow aws bohb wandb notebook mocks browser)
    set_up "${extras[@]}"
    cd "$here"
    exec "$python" -m pytest "${@:2}"
    ;;
  --evaluate)
    set_up
    exec "$python" -P -m procgen_kit evaluate "${@:2}"
    ;;
  --version | [!-]*)
    set_up
    exec "$python" -P -m procgen_kit "$@"
    ;;
esac

train='' rollout='' rest=()
for argument in "$@"; do
  case $argument in
    --train) train=1 ;;
    --rollout) rollout=1 ;;
    *) rest+=("$argument") ;;
  esac
done

if [[ -z $train$rollout ]]; then
  echo "run.sh: say what to do with '$1': add --train or --rollout." >&2
  usage >&2
  exit 2
fi
set_up
if [[ $train ]]; then
  exec "$python" "$here/train.py" "${rest[@]}" ${rollout:+--rollout}
fi
exec "$python" "$here/rollout.py" "${rest[@]}"
