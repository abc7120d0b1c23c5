"""Add the files that `procgen-kit init` copies to the wheel. pyproject.toml has the settings."""

import shutil
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

sys.path.insert(0, str(Path(__file__).parent))

from procgen_kit.install.starter import STARTER_IN_WHEEL, write_starter


class BuildWithStarter(build_py):
    def run(self) -> None:
        shutil.rmtree(self.build_lib, ignore_errors=True)  # Otherwise deleted files would ship.
        super().run()
        if not self.editable_mode:
            write_starter(Path(self.build_lib, STARTER_IN_WHEEL))


setup(cmdclass={"build_py": BuildWithStarter})
