"""Put the starter files in the wheel, for `procgen-kit init`. All else is in pyproject.toml."""

import shutil
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

sys.path.insert(0, str(Path(__file__).parent))

from procgen_kit.install.starter import IN_WHEEL, write_starter


class BuildWithStarter(build_py):
    def run(self) -> None:
        shutil.rmtree(self.build_lib, ignore_errors=True)  # Or deleted files would ship.
        super().run()
        if not self.editable_mode:
            write_starter(Path(self.build_lib, IN_WHEEL))


setup(cmdclass={"build_py": BuildWithStarter})
