import subprocess
import sys

LOAD_TWICE = """\
import gc, weakref
from pathlib import Path
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.plugins.scan import PluginKind

class Cycle: pass

registry = PluginRegistry(Path.cwd())
registry.load(PluginKind.ALGORITHM, "BatchedPPO")
assert gc.isenabled() and gc.get_freeze_count() > 100_000

cycle = Cycle()
cycle.itself, watch = cycle, weakref.ref(cycle)
registry.load(PluginKind.ALGORITHM, "BatchedPPG")
del cycle
gc.collect()
assert watch() is None
"""


def test_gc_freezes_imported_libraries_but_still_collects_later_cycles(root):
    command = [sys.executable, "-c", LOAD_TWICE]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
