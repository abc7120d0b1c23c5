"""The `procgen-kit` command: one thin module for each subcommand."""

import sys

if sys.platform == "win32":  # Not even `doctor` can be imported there.
    sys.exit("procgen-kit does not run on Windows itself. Run `wsl --install`, and use it there.")
