"""Ships csrc/ inside the package. `build_ext` compiles it against the installed torch."""

import subprocess
import sys
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class BuildIntoCache(build_ext):
    def run(self) -> None:
        subprocess.run([sys.executable, "-m", "torchext.build"], cwd=ROOT, check=True)


native = ["torchext.csrc"]
native += [f"torchext.csrc.{path.name}" for path in (ROOT / "csrc").iterdir() if path.is_dir()]

setup(
    packages=find_packages(include=["torchext*"]) + native,
    package_dir={"torchext.csrc": "csrc"},
    package_data={"": ["*.h", "*.cpp", "py.typed"]},
    cmdclass={"build_ext": BuildIntoCache},
)
