"""Ships csrc/ inside the package. `build_ext` compiles it against the installed torch."""

import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent


class BuildIntoCache(build_ext):
    def run(self) -> None:
        if status := subprocess.call([sys.executable, "-m", "torchext.build"], cwd=ROOT):
            raise SystemExit(status)


class CopyAfresh(build_py):
    def run(self) -> None:
        # setuptools would ship files left here by an earlier version, and the builder compiles
        # every C++ file that it finds.
        staged = Path(self.build_lib, "torchext").resolve()
        if staged != ROOT / "torchext":
            shutil.rmtree(staged, ignore_errors=True)
        super().run()


folders = {path.parent for path in (ROOT / "csrc").rglob("*") if path.suffix in (".h", ".cpp")}
native = sorted(".".join(["torchext", *folder.relative_to(ROOT).parts]) for folder in folders)

setup(
    packages=find_packages(include=["torchext", "torchext.*"]) + native,
    package_dir={"torchext.csrc": "csrc"},
    package_data={"": ["*.h", "*.cpp", "*.pyi", "py.typed"]},
    cmdclass={"build_ext": BuildIntoCache, "build_py": CopyAfresh},
)
