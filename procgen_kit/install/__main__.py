"""`python -m procgen_kit.install SUBMISSION VENV [EXTRA...]`, as run.sh calls it."""

import sys
from pathlib import Path

from evaluator.documents.errors import Failure
from procgen_kit.install.environment import ensure
from procgen_kit.streams import tolerate_closed_outputs

tolerate_closed_outputs()
try:
    ensure(Path(sys.argv[1]), Path(sys.argv[2]), set(sys.argv[3:]))
except Failure as failure:
    print(failure, file=sys.stderr)
    sys.exit(failure.exit_status)
except KeyboardInterrupt:
    print("Interrupted. Run the same command to continue the set-up.", file=sys.stderr)
    sys.exit(130)
