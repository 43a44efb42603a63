"""What the sdist, and a wheel built from it, hold."""

import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def files(folder):
    paths = (path for path in (ROOT / folder).rglob("[!.]*") if "__pycache__" not in path.parts)
    return {path.relative_to(ROOT).as_posix() for path in paths if path.is_file()}


def make(kind, tree):
    # With torch out of reach, as in pip's isolated build.
    code = (
        "import sys; sys.modules['torch'] = None; "
        f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tree, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (archive,) = (tree / "dist").iterdir()
    return archive


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    tree = tmp_path_factory.mktemp("checkout")
    for folder in ("csrc", "torchext", "tests"):
        shutil.copytree(ROOT / folder, tree / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for path in ROOT.iterdir():
        if path.is_file() and path.name != ".git":
            shutil.copy(path, tree)
    with tarfile.open(make("sdist", tree)) as archive:
        members = [member for member in archive if member.isfile()]
        return {m.name.partition("/")[2]: archive.extractfile(m).read() for m in members}


def test_the_sdist_holds_the_sources_and_tests(sdist):
    assert not (files("csrc") | files("torchext") | files("tests") | {"Makefile"}) - set(sdist)


def test_the_wheel_holds_the_package_and_all_its_cpp_and_nothing_stale(sdist, tmp_path):
    for name, text in {**sdist, "build/lib/torchext/csrc/removed.cpp": b""}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text)
    wheel = make("wheel", tmp_path)
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == files("torchext") | {f"torchext/{name}" for name in files("csrc")}
    assert "torchext/py.typed" in shipped and wheel.name.endswith("-py3-none-any.whl")


def test_an_isolated_build_fetches_no_torch():
    requires = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    assert [name.partition(">")[0] for name in requires] == ["setuptools"]
