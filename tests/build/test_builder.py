"""The builder, on a tiny source tree. Every path in these tests holds a space and a dollar."""

import contextlib
import ctypes
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import torchext.build
from torchext.build import BuildError, cache, ensure_built, extension_flags, fingerprint
from torchext.build.versions import TESTED_TORCH

TREE = {
    "core/prelude.h": '#define PUBLIC extern "C" __attribute__((visibility("default")))\n',
    "parts/inner.h": "#define ANSWER 42\n",
    "parts/outer.h": '#include "inner.h"\n',
    "parts/answer.cpp": '#include "parts/outer.h"\nPUBLIC int answer() { return ANSWER; }\n',
    "parts/twice.cpp": "PUBLIC int twice(int x) { return 2 * x; }\n",
    "other.cpp": "PUBLIC int other() { return 1; }\n",
}

MODULE = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C"};
PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&definition); }
"""

# Logs its arguments. While `hold` exists, it leaves half an output for the top folder and stalls.
COMPILER = """#!/bin/sh
here=$(dirname "$0")
echo "$*" >> "$here/log"
case "$*" in *" -c unit.cc "*)
  if [ -e "$here/hold" ]; then
    for output; do :; done
    echo half > "$output"
    echo $$ > "$here/pid" && mv "$here/pid" "$here/stalled"
    while [ -e "$here/hold" ]; do sleep 0.05; done
  fi
esac
exec {real} "$@"
"""


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.root = folder / "csrc"
        self.cache = folder / "cache"
        for name, text in TREE.items():
            self.write(name, text)

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def build(self):
        return ensure_built(self.root)

    def steps(self):
        """What the compiler has made since the last call."""
        log = self.folder / "log"
        words = log.read_text().split() if log.exists() else []
        log.unlink(missing_ok=True)
        names = {"c++-header": "header", "-shared": "link"}
        return sorted(names.get(w, w) for w in words if w in names or w.endswith(".cc"))

    def start_import(self, output):
        """Imports a package that consists of the builder and this tree."""
        package = self.folder / "torchext"
        if not package.exists():
            shutil.copytree(Path(torchext.build.__file__).parent, package / "build")
            (package / "__init__.py").write_text("from torchext.build import load\nC = load()\n")
            self.write("module.cpp", MODULE)
        with open(output, "w") as file:
            command = [sys.executable, "-c", "import torchext; print(torchext.C.__file__)"]
            return subprocess.Popen(command, cwd=self.folder, stdout=file, stderr=file)


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path / "my $work")
    compiler = project.folder / "my c++"
    compiler.write_text(COMPILER.format(real=os.environ.get("CXX") or "c++"))
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("TORCHEXT_CACHE_DIR", str(project.cache))
    for name in ("TORCHEXT_CXXFLAGS", "LD_PRELOAD", "PYTHONSAFEPATH"):
        monkeypatch.delenv(name, raising=False)
    yield project
    (project.folder / "hold").unlink(missing_ok=True)


def answer(binary):
    return ctypes.CDLL(str(binary)).answer()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def is_running(pid):
    # A container may have nobody to reap an orphan, and `os.kill` counts a zombie as alive.
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def age(path, days):
    then = time.time() - days * 24 * 3600
    os.utime(path, (then, then))


def test_a_first_build_shows_progress_and_a_second_does_nothing(project, capsys, monkeypatch):
    binary = project.build()
    assert answer(binary) == 42 and ctypes.CDLL(str(binary)).twice(4) == 8
    output = capsys.readouterr()
    # A CUDA build of torch logs a line of its own on a machine without a GPU.
    first, *steps, last = (line for line in output.err.splitlines() if line.startswith("torchext:"))
    assert f"for torch {torch.__version__} into {binary.parent}" in first
    assert [step.split()[1] for step in steps] == ["[1/4]", "[2/4]", "[3/4]", "[4/4]"]
    assert last.startswith("torchext: built in") and not output.out
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert project.build() == binary and capsys.readouterr() == ("", "")


def test_a_checkout_rebuilds_only_what_changed(project):
    (project.folder / "setup.py").touch()
    project.build()
    everything = ["header", "link", "parts/unit.cc", "unit.cc"]
    assert project.steps() == everything
    # Clang's header cannot be kept.
    header = [] if list(project.cache.rglob("*.gch")) else ["header"]
    assert not header or "clang" in subprocess.getoutput(f"{shlex.quote(os.environ['CXX'])} -v")
    project.write("parts/inner.h", "#define ANSWER 43\n")
    assert answer(project.build()) == 43
    assert project.steps() == [*header, "link", "parts/unit.cc"]
    project.write("core/prelude.h", TREE["core/prelude.h"] + "// Edited.\n")
    project.build()
    assert project.steps() == everything
    assert len(list(project.cache.rglob("*.gch"))) == 1 - len(header)


def test_an_install_leaves_no_header_and_spares_a_checkouts_files(project):
    project.build()
    assert not list(project.cache.rglob("*.gch")) and not list(project.cache.rglob("work-*"))
    (project.folder / "setup.py").touch()
    project.write("other.cpp", "// The checkout's.\n")
    project.build()
    kept = set(project.cache.rglob("*"))
    (project.folder / "setup.py").unlink()
    project.write("other.cpp", "// The install's.\n")
    project.build()
    assert kept < set(project.cache.rglob("*"))


def test_an_editors_lock_file_is_not_a_source(project):
    before = fingerprint.Sources(project.root).digest_of_all()
    (project.root / ".#other.cpp").symlink_to("nowhere")
    assert fingerprint.Sources(project.root).digest_of_all() == before


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["kill", "interrupt"])
def test_recovers_from_a_killed_build_whose_compilers_die_with_it(project, tmp_path, how):
    hold, stalled = project.folder / "hold", project.folder / "stalled"
    hold.touch()
    # A shell's background jobs inherit an ignored SIGINT; a handler resets to the default.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    victim = project.start_import(tmp_path / "output")
    signal.signal(signal.SIGINT, previous)
    try:
        wait_until(lambda: stalled.exists() or victim.poll() is not None)
        compiler = int(stalled.read_text())
        assert is_running(compiler)
        # Progress comes during the build, not after it.
        wait_until(lambda: "[1/" in (tmp_path / "output").read_text())
        victim.send_signal(how)
        victim.wait(30)
    finally:
        victim.kill()
    wait_until(lambda: not is_running(compiler), seconds=30)
    assert not list(project.cache.rglob("_C*.so"))
    hold.unlink()
    assert ctypes.CDLL(str(project.build())).other() == 1
    assert not list(project.cache.rglob("work-*"))


def test_four_simultaneous_imports_build_once(project, tmp_path):
    hold = project.folder / "hold"
    hold.touch()
    outputs = [tmp_path / f"output{i}" for i in range(4)]
    imports = [project.start_import(output) for output in outputs]
    try:
        wait_until(lambda: sum("waiting for another" in o.read_text() for o in outputs) == 3)
        hold.unlink()
        assert [process.wait(120) for process in imports] == [0] * 4
    finally:
        for process in imports:
            process.kill()
    assert project.steps() == ["header", "link", "parts/unit.cc", "unit.cc"]
    assert {o.read_text().splitlines()[-1] for o in outputs} == {str(project.build())}


def test_a_different_torch_reuses_nothing(project, monkeypatch):
    old, steps = project.build(), project.steps()
    monkeypatch.setattr(torch.version, "git_version", "another commit")
    assert project.build() != old and project.steps() == steps


@pytest.mark.parametrize(
    ("target", "value"),
    [
        ("torch.__version__", "2.99.0"),
        ("torch.version.cuda", "99.0"),
        ("torch.version.hip", "99.0"),
        ("torch.version.debug", not torch.version.debug),
        ("torch.compiled_with_cxx11_abi", lambda abi=torch._C._GLIBCXX_USE_CXX11_ABI: not abi),
        ("sysconfig.get_config_var", lambda name: "another Python"),
        ("os.environ", {"TORCHEXT_CXXFLAGS": "-O0"}),
    ],
)
def test_the_path_depends_on(target, value, monkeypatch):
    before = fingerprint.toolchain()
    with monkeypatch.context() as patch:
        patch.setattr(target, value)
        assert fingerprint.toolchain() != before


def test_prunes_what_is_long_unused_for_any_torch(project):
    def planted(name):
        folder = project.cache / name
        (folder / "objects-0").mkdir(parents=True)
        paths = [folder / "_C-0.so", folder / "objects-0/prelude-0.gch"]
        for path in (*paths, folder / "lock"):
            path.touch()
            age(path, 40)
        return paths

    used = project.build()
    age(used, 40)
    project.build()
    unused, busy, foreign = planted("torch-1.0-a"), planted("torch-1.0-b"), planted("notes")
    project.write("other.cpp", "")
    with cache.locked(busy[0].parent):
        project.build()
    assert not any(path.exists() for path in unused)
    assert all(path.exists() for path in (used, *busy, *foreign))


def test_a_read_only_cache_that_holds_the_binary_is_enough(project, monkeypatch):
    binary = project.build()
    age(binary, 40)

    def refuse(*args, **kwargs):
        raise PermissionError("read-only")

    # Permission bits would not stop root.
    with monkeypatch.context() as patch:
        for name in ("os.utime", "os.mkdir", "fcntl.flock"):
            patch.setattr(name, refuse)
        assert project.build() == binary


def test_no_writable_cache(project):
    project.cache.write_text("A file, which not even root can make a folder in.")
    with pytest.raises(BuildError, match=r"cannot build in .*cache.* Set TORCHEXT_CACHE_DIR"):
        project.build()


def test_no_compiler(project, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BuildError, match="CXX=no-such-compiler is not a program"):
        project.build()
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(project.root))
    with pytest.raises(BuildError, match=r"none is on the PATH.*apt install g\+\+.*set CXX"):
        project.build()


def test_cxx_may_be_a_relative_command_with_arguments(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("CXX", "'./my c++' -DFROM_CXX=7")
    monkeypatch.setenv("TORCHEXT_CXXFLAGS", "'-DFROM_FLAGS=1 + 2'")
    project.write("parts/inner.h", "#define ANSWER FROM_CXX + FROM_FLAGS\n")
    assert answer(project.build()) == 10


def test_bad_settings_are_named(project, monkeypatch):
    with pytest.raises(BuildError, match=r"no core/prelude\.h.*`root`"):
        ensure_built(project.folder)
    monkeypatch.setenv("TORCHEXT_CXXFLAGS", "'-O0")
    with pytest.raises(BuildError, match="cannot read TORCHEXT_CXXFLAGS"):
        project.build()


def test_a_failed_build_shows_why_and_names_the_tested_range(project):
    project.write("other.cpp", "int broken = undeclared_name;\n")
    with pytest.raises(BuildError, match=r"(?s)other\.cpp:1.*undeclared_name") as caught:
        project.build()
    assert f"against torch {torch.__version__}" in str(caught.value)
    assert f"tested with torch {TESTED_TORCH}" in str(caught.value)
    assert not list(project.cache.rglob("_C*.so")) and not list(project.cache.rglob("work-*"))


def test_a_binary_that_does_not_load_says_what_to_do(tmp_path, monkeypatch):
    damaged = tmp_path / "_C-0.so"
    damaged.write_text("Not a library.")
    monkeypatch.setattr(sys.modules["torchext.build.load"], "_binary", lambda: damaged)
    with pytest.raises(BuildError, match=r"_C-0\.so.*Delete that file"):
        torchext.build.load()


def test_extension_flags_name_the_headers_and_the_loaded_binary(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHEXT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    flags = extension_flags()
    assert Path(flags["extra_include_paths"][0], "transforms/call.h").exists()
    assert shlex.split(flags["extra_ldflags"][0]) == [torchext.core.native.C.__file__]
