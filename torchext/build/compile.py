"""Builds the extension under a lock, in a fresh folder, and publishes it by rename.

Object files are named by the text they were compiled from and are published by rename too. So a
rebuild compiles only what changed, and a killed build leaves nothing half-written to trust.
"""

import contextlib
import fcntl
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from torchext.build import fingerprint
from torchext.build.fingerprint import Sources

TESTED_TORCH = "2.11 to 2.13"
PRELUDE = "core/prelude.h"

_SECONDS_TO_KEEP_OBJECTS = 24 * 3600
_BYTES_PER_JOB = 2 << 30


class BuildError(ImportError):
    """The extension could not be compiled or loaded."""


def ensure_built(root: Path | None = None) -> Path:
    """The path of the binary for the running torch, compiling it if there is none."""
    sources = Sources(root or fingerprint.source_root())
    binary = fingerprint.binary_path(sources)
    if os.path.exists(binary):
        return binary
    compiler = _find_compiler()
    try:
        binary.parent.mkdir(parents=True, exist_ok=True)
        with _locked(binary.parent / "lock"):
            if not binary.exists():
                _build(sources, compiler, binary)
    except OSError as error:
        raise BuildError(
            f"torchext cannot write its build cache at {binary.parent} ({error.strerror}). "
            "Set TORCHEXT_CACHE_DIR to a folder you can write to."
        ) from error
    return binary


def _say(message: str) -> None:
    print(f"torchext: {message}", file=sys.stderr, flush=True)


def _find_compiler() -> list[str]:
    chosen = os.environ.get("CXX")
    for candidate in [chosen] if chosen else ["c++", "g++", "clang++"]:
        command = shlex.split(candidate)
        if command and shutil.which(command[0]):
            return command
    problem = f"CXX={chosen} is not a program" if chosen else "none is on the PATH"
    raise BuildError(
        f"torchext needs a C++20 compiler for its first import, and {problem}. Install one "
        "(on Debian or Ubuntu: apt install g++), or set CXX to its path."
    )


def _find_ninja() -> str:
    # The environment may not be activated, so its scripts may not be on the PATH.
    try:
        from ninja import BIN_DIR as folder
    except ImportError:
        folder = None
    found = shutil.which("ninja", path=folder) or shutil.which("ninja")
    if found is None:
        raise BuildError("torchext needs ninja for its first import: pip install ninja")
    return found


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """An OS lock, which ends with its process however that ends."""
    with open(path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _say("waiting for another process to finish the build")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _jobs() -> int:
    if (chosen := os.environ.get("MAX_JOBS", "")).isdigit():
        return int(chosen)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(cores or 1, memory // _BYTES_PER_JOB))


def _build(sources: Sources, compiler: list[str], binary: Path) -> None:
    _say(
        f"compiling its C++ for torch {torch.__version__} into {binary.parent}. "
        "This happens once and takes a few minutes."
    )
    started = time.monotonic()
    for abandoned in binary.parent.glob("work-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    objects = binary.parent / f"objects-{fingerprint.digest(*compiler)}"
    objects.mkdir(exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix="work-", dir=binary.parent))
    try:
        # Compile the very text that was hashed, whatever happens to the tree meanwhile.
        for name, text in sources.texts.items():
            (work / name).parent.mkdir(parents=True, exist_ok=True)
            (work / name).write_bytes(text)
        (work / "build.ninja").write_text(_plan(sources, compiler, objects))
        _run_ninja(work)
        os.replace(work / "_C.so", binary)
    finally:
        shutil.rmtree(work, ignore_errors=True)
    _prune(objects)
    _say(f"built in {time.monotonic() - started:.0f} s")


def _plan(sources: Sources, compiler: list[str], objects: Path) -> str:
    """A ninja file that makes the missing objects and links all of them."""
    torch_root = Path(torch.__file__).parent
    includes = [torch_root / "include", sysconfig.get_path("include")]
    flags = [*compiler, *fingerprint.compile_flags(), "-I.", *(f"-isystem{i}" for i in includes)]
    libraries = [f"-L{torch_root / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    if sys.platform == "darwin":
        libraries += ["-undefined", "dynamic_lookup"]

    def command(words: list[str]) -> str:
        return shlex.join(words).replace("$", "$$")

    def stored(name: str, suffix: str) -> Path:
        return objects / f"{Path(name).stem}-{sources.digest_of(name, PRELUDE)}{suffix}"

    def relative(path: Path) -> str:
        return f"../{objects.name}/{path.name}"

    cxx = command(flags)
    publish = "-o $temporary && mv $temporary $out"
    lines = [
        f"rule precompile\n command = {cxx} -x c++-header $in {publish}\n description = headers",
        "rule place\n command = ln -s ../$in $out\n description = headers",
        f"rule compile\n command = {cxx} -include {PRELUDE} -c $in {publish}\n description = $in",
        f"rule link\n command = {command([*compiler, '-shared', *fingerprint.extra_flags()])}"
        f" $in {command(libraries)} -o $out\n description = linking",
    ]
    units = {name: stored(name, ".o") for name in sources.texts if name.endswith(".cpp")}
    header = stored(PRELUDE, ".gch")
    if not header.exists():
        lines.append(f"build {relative(header)}: precompile {PRELUDE}\n temporary = prelude.tmp")
    lines.append(f"build {PRELUDE}.gch: place {relative(header)}")
    for name, path in units.items():
        if not path.exists():
            lines.append(
                f"build {relative(path)}: compile {name} | {PRELUDE}.gch\n temporary = {name}.o"
            )
    lines.append(f"build _C.so: link {' '.join(map(relative, units.values()))}\ndefault _C.so\n")
    for path in (header, *units.values()):
        if path.exists():
            path.touch()  # Still in use: spare it from pruning.
    return "\n".join(lines)


def _run_ninja(work: Path) -> None:
    status = "torchext: [%f/%t] "
    with subprocess.Popen(
        [_find_ninja(), f"-j{_jobs()}"],
        cwd=work,
        env={**os.environ, "NINJA_STATUS": status},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as ninja:
        assert ninja.stdout is not None
        diagnostics = []
        for line in ninja.stdout:
            if line.startswith("torchext: ["):
                print(line, end="", file=sys.stderr, flush=True)
            else:
                diagnostics.append(line)
    output = "".join(diagnostics)
    if ninja.returncode:
        raise BuildError(
            f"{output}\ntorchext failed to compile against torch {torch.__version__}; the "
            f"compiler's output is above. It is tested with torch {TESTED_TORCH}, and needs a "
            "C++20 compiler (set CXX to choose one) and Python's headers (python3-dev)."
        )
    print(output, end="", file=sys.stderr)


def _prune(objects: Path) -> None:
    """Only a checkout is ever rebuilt, so only it keeps its objects and the large header."""
    in_checkout = (fingerprint.source_root().parent / "setup.py").exists()
    oldest = time.time() - _SECONDS_TO_KEEP_OBJECTS
    for path in objects.iterdir():
        if not in_checkout or path.stat().st_mtime < oldest:
            path.unlink(missing_ok=True)
