import subprocess
import sys

LOAD_TWICE = """\
import gc, weakref
from pathlib import Path
from procgen_kit.plugins.catalogue import Catalogue
from procgen_kit.plugins.scan import Kind

class Cycle: pass

catalogue = Catalogue(Path.cwd())
catalogue.load(Kind.ALGORITHM, "BatchedPPO")
assert gc.isenabled() and gc.get_freeze_count() > 100_000

cycle = Cycle()
cycle.itself, watch = cycle, weakref.ref(cycle)
catalogue.load(Kind.ALGORITHM, "BatchedPPG")
del cycle
gc.collect()
assert watch() is None
"""


def test_the_libraries_are_never_collected_and_a_later_cycle_still_is(root):
    command = [sys.executable, "-c", LOAD_TWICE]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
