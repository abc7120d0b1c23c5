"""Run `procgen-kit` commands in forks of a process that has loaded torch, RLlib and the engine.

`Submission.run_warm` writes a JSON request to standard input, and reads back the command's process
ID and then its exit status. Each command imports the submission's own copy of the kit.
"""

import importlib
import json
import os
import runpy
import sys

from evaluator.games import library
from procgen_kit.plugins import libraries

libraries.before_importing_ray()
with libraries.without_garbage_collection():
    importlib.import_module("torch")
    importlib.import_module("ray.rllib.algorithms.algorithm")
library.initialise_engine()
for name in [name for name in sys.modules if name.startswith(("procgen_kit", "evaluator"))]:
    del sys.modules[name]

for line in sys.stdin:
    if pid := os.fork():
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
        continue
    request = json.loads(line)
    os.setsid()
    os.chdir(request["folder"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(request["output"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
    os.dup2(1, 2)
    os.environ.clear()
    os.environ.update(request["variables"])
    sys.path[0], sys.argv[1:] = request["folder"], request["arguments"]
    runpy.run_module("procgen_kit", run_name="__main__")
