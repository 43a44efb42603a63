"""Finds the compiler and ninja, and runs them."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

_BYTES_PER_JOB = 2 << 30
_PROGRESS = "torchext: ["

# Runs its arguments, and stops them when its input closes. The OS closes that pipe however we die,
# and ninja passes the signal on, so no compiler outlives the import that started it.
_TETHER = 'exec 3<&0; (read -r _ <&3; kill 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'


class BuildError(ImportError):
    """The extension could not be compiled or loaded."""


def find_compiler() -> list[str]:
    chosen = os.environ.get("CXX", "").strip()
    for candidate in [chosen] if chosen else ["c++", "g++", "clang++"]:
        # Either one path, which may hold spaces, or a command such as `ccache g++`.
        program, *rest = [candidate] if shutil.which(candidate) else split("CXX", candidate)
        if shutil.which(program):
            # The build runs in another folder.
            return [os.path.abspath(program) if os.sep in program else program, *rest]
    problem = f"CXX={chosen} is not a program" if chosen else "none is on the PATH"
    raise BuildError(
        f"torchext needs a C++20 compiler for its first import, and {problem}. Install one "
        "(on Debian or Ubuntu: apt install g++), or set CXX to its path."
    )


def split(variable: str, value: str) -> list[str]:
    try:
        return shlex.split(value)
    except ValueError as error:
        raise BuildError(
            f"torchext cannot read {variable}={value} ({error}). Quote it as for a shell."
        ) from None


def is_clang(compiler: list[str]) -> bool:
    # The name does not tell: on macOS, `c++` and `g++` are Clang too.
    answer = subprocess.run([*compiler, "--version"], capture_output=True, env=environment())
    return b"clang" in answer.stdout


def find_ninja() -> str:
    # The environment may not be activated, so its scripts may not be on the PATH.
    try:
        from ninja import BIN_DIR as folder
    except ImportError:
        folder = ""
    found = shutil.which("ninja", path=folder) or shutil.which("ninja")
    if found is None:
        raise BuildError("torchext needs ninja for its first import: pip install ninja")
    return os.path.abspath(found)


def _jobs() -> int:
    if (chosen := os.environ.get("MAX_JOBS", "")).isdecimal():
        return max(1, int(chosen))  # To ninja, 0 means no limit.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # A container may have far less than its host.
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return max(1, min(cores or 1, memory // _BYTES_PER_JOB))


def environment() -> dict[str, str]:
    variables = {**os.environ, "NINJA_STATUS": f"{_PROGRESS}%f/%t] "}
    # A sanitizer that was preloaded for Python would slow the compiler and report its leaks.
    if re.search(r"lib\w+san\.so|libclang_rt", variables.get("LD_PRELOAD", "")):
        del variables["LD_PRELOAD"]
    return variables


def run_ninja(ninja: str, work: Path) -> tuple[bool, str]:
    """Shows progress as it comes. Returns whether the build succeeded, and all other output."""
    with subprocess.Popen(
        ["/bin/sh", "-c", _TETHER, "sh", ninja, f"-j{_jobs()}"],
        cwd=work,
        env=environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,  # So that the tether's `kill 0` reaches nothing but ninja.
        text=True,
        errors="replace",
    ) as process:
        assert process.stdout is not None
        diagnostics = []
        for line in process.stdout:
            if line.startswith(_PROGRESS):
                print(line, end="", file=sys.stderr, flush=True)
            else:
                diagnostics.append(line)
        return process.wait() == 0, "".join(diagnostics)
