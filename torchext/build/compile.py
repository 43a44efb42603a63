"""Builds the extension under a lock, in a fresh folder, and publishes it by rename.

Object files are named by the text they were compiled from and are published by rename too. So a
rebuild compiles only the folders that changed, and a killed build leaves nothing half-written.
"""

import os
import shlex
import shutil
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import torch

from torchext.build import cache, fingerprint, tools
from torchext.build.fingerprint import Sources
from torchext.build.tools import BuildError
from torchext.build.versions import TESTED_TORCH

PRELUDE = "core/prelude.h"
_UNIT = "unit.cc"


def ensure_built(root: str | os.PathLike[str] | None = None) -> Path:
    """The path of the binary for the running torch, compiling it if there is none.

    `root` is a tree of C++ sources to build in place of the package's own.
    """
    sources = Sources(fingerprint.source_root() if root is None else Path(root).absolute())
    if PRELUDE not in sources.texts:
        fix = "Install torchext again." if root is None else "`root` must be a copy of csrc/."
        raise BuildError(f"torchext found no {PRELUDE} in {sources.root}. {fix}")
    binary = fingerprint.binary_path(sources)
    if cache.claim(binary):
        return binary
    folder = binary.parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with cache.locked(folder, lambda: _say("waiting for another process to finish the build")):
            if binary.exists():
                return binary
            _build(sources, binary)
    except OSError as error:
        raise BuildError(
            f"torchext cannot build in its cache at {folder} ({error}). "
            "Set TORCHEXT_CACHE_DIR to a local folder that you can write to."
        ) from error
    cache.prune(folder.parent)
    return binary


def _say(message: str) -> None:
    print(f"torchext: {message}", file=sys.stderr, flush=True)


def _build(sources: Sources, binary: Path) -> None:
    compiler, ninja = tools.find_compiler(), tools.find_ninja()
    _say(
        f"compiling its C++ for torch {torch.__version__} into {binary.parent}. "
        "This happens once and takes a few minutes."
    )
    started = time.monotonic()
    cache.remove_abandoned_work(binary.parent)
    work = Path(tempfile.mkdtemp(prefix="work-", dir=binary.parent))
    try:
        # Compile the very text that was hashed, whatever happens to the tree meanwhile.
        for name, text in sources.texts.items():
            (work / name).parent.mkdir(parents=True, exist_ok=True)
            (work / name).write_bytes(text)
        for folder, names in sources.units().items():
            (work / folder / _UNIT).write_text("".join(f"#include <{name}>\n" for name in names))
        (work / "build.ninja").write_bytes(os.fsencode(_plan(sources, compiler, binary)))
        succeeded, output = tools.run_ninja(ninja, work)
        if not succeeded:
            raise BuildError(
                f"{output}\ntorchext failed to compile against torch {torch.__version__}; the "
                f"compiler's output is above. It is tested with torch {TESTED_TORCH}, and needs a "
                "C++20 compiler (set CXX to choose one) and Python's headers (python3-dev). If the "
                "compiler was killed, memory ran out: set MAX_JOBS=1."
            )
        print(output, end="", file=sys.stderr)
        with open(work / "_C.so", "rb") as linked:
            os.fsync(linked.fileno())  # Or a power cut could leave the name without the contents.
        os.replace(work / "_C.so", binary)
    finally:
        shutil.rmtree(work, ignore_errors=True)
    _say(f"built in {time.monotonic() - started:.0f} s")


def _rules(compiler: list[str], binary: Path) -> list[str]:
    def command(*words: str) -> str:
        return shlex.join(words).replace("$", "$$")

    from torch.utils import cpp_extension  # Late, as it imports setuptools.

    folders = [*cpp_extension.include_paths(), sysconfig.get_path("include")]
    includes = [f"-isystem{folder}" for folder in folders]
    libraries = [f"-L{folder}" for folder in cpp_extension.library_paths()]
    libraries += ["-lc10", "-ltorch_cpu", "-ltorch_python"]
    if sys.platform == "darwin":
        libraries += ["-undefined", "dynamic_lookup"]
    else:
        # A library of rules then needs this very binary by name. If another one is loaded, it
        # fails to load, where by path it would bring in a second copy and register with that.
        libraries += [f"-Wl,-soname,{binary.name}"]
    cxx = command(*compiler, *fingerprint.compile_flags(), "-I.", *includes)
    link = command(*compiler, "-shared", *fingerprint.extra_flags())
    publish = "-c $in -o $temporary && mv $temporary $out"
    return [
        f"rule precompile\n command = {cxx} -x c++-header {publish}\n description = headers",
        "rule place\n command = ln -s ../$in $out\n description = placing headers",
        f"rule compile\n command = {cxx} -include {PRELUDE} {publish}\n description = $folder",
        f"rule link\n command = {link} $in {command(*libraries)} -o $out\n description = linking",
    ]


def _plan(sources: Sources, compiler: list[str], binary: Path) -> str:
    """A ninja file that makes the missing objects and links all of them."""
    objects = binary.parent / f"objects-{fingerprint.digest(*compiler)}"
    objects.mkdir(exist_ok=True)

    def stored(stem: str, names: list[str], suffix: str) -> Path:
        return objects / f"{stem}-{sources.digest_of(*names, PRELUDE)}{suffix}"

    def escaped(name: str) -> str:
        return name.replace("$", "$$").replace(" ", "$ ").replace(":", "$:")

    def relative(path: Path) -> str:
        return escaped(f"../{objects.name}/{path.name}")

    lines = _rules(compiler, binary)
    header, placed = stored("prelude", [], ".gch"), f"{PRELUDE}.gch"
    precompile = f"precompile {PRELUDE}\n temporary = prelude.tmp"
    # The header is huge, so it is stored only for a checkout, which will be rebuilt. Clang ties
    # it to the folder that it was made in, so there it is of no use to the next build.
    in_checkout = (sources.root.parent / "setup.py").exists()
    if header.exists():
        os.utime(header)  # Pruning keeps the one used last.
        lines.append(f"build {placed}: place {relative(header)}")
    elif in_checkout and not tools.is_clang(compiler):
        lines.append(f"build {relative(header)}: {precompile}")
        lines.append(f"build {placed}: place {relative(header)}")
    else:
        lines.append(f"build {placed}: {precompile}")

    units = {folder: stored("unit", names, ".o") for folder, names in sources.units().items()}
    for folder, path in units.items():
        if not cache.claim(path):
            lines.append(f"build {relative(path)}: compile {escaped(folder)}/{_UNIT} | {placed}")
            lines += [f" temporary = {path.name}", f" folder = {escaped(folder)}"]
    lines.append(f"build _C.so: link {' '.join(map(relative, units.values()))}\ndefault _C.so\n")
    return "\n".join(lines)
