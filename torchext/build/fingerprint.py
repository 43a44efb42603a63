"""Names a build by everything that decides whether its binary may be loaded."""

import hashlib
import os
import posixpath
import re
import sys
import sysconfig
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from torchext.build import tools

_PACKAGE = Path(__file__).resolve().parents[1]
_INCLUDE = re.compile(rb'#\s*include\s*["<]([^">]+)')


def digest(*parts: str | bytes) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part.encode() if isinstance(part, str) else part)
        hasher.update(b"\0")
    return hasher.hexdigest()[:16]


def source_root() -> Path:
    """csrc/ lies inside an installed package, and beside it in a checkout."""
    installed = _PACKAGE / "csrc"
    return installed if installed.is_dir() else _PACKAGE.parent / "csrc"


def cache_root() -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torchext")
    return Path(os.path.expanduser(os.environ.get("TORCHEXT_CACHE_DIR") or default)).absolute()


def extra_flags() -> list[str]:
    """Flags that the user adds to both compiling and linking, such as sanitizers."""
    return tools.split("TORCHEXT_CXXFLAGS", os.environ.get("TORCHEXT_CXXFLAGS", ""))


def compile_flags() -> list[str]:
    abi = int(torch.compiled_with_cxx11_abi())
    base = ["-std=c++20", "-O2", "-fPIC", "-DNDEBUG", f"-D_GLIBCXX_USE_CXX11_ABI={abi}"]
    # GCC sees uninitialized reads in torch's `std::optional`s, where there are none. Clang does
    # not know that warning.
    quiet = ["-Wno-attributes", "-Wno-maybe-uninitialized", "-Wno-unknown-warning-option"]
    return [*base, "-fvisibility=hidden", "-Wall", *quiet, *extra_flags()]


def toolchain() -> str:
    """A folder name for the running torch, Python and flags."""
    facts = (
        torch.__version__,
        torch.version.git_version,
        torch.version.debug,
        torch.version.cuda,
        torch.version.hip,
        getattr(torch.version, "xpu", None),
        sysconfig.get_config_var("SOABI"),
        sys.platform,
        compile_flags(),
    )
    return f"torch-{torch.__version__}-{sys.implementation.cache_tag}-{digest(repr(facts))}"


@dataclass(frozen=True)
class Sources:
    """A tree of C++ files, read once."""

    root: Path

    @cached_property
    def texts(self) -> dict[str, bytes]:
        # Hidden files are an editor's locks and backups.
        paths = sorted(path for path in self.root.rglob("[!.]*") if path.suffix in (".h", ".cpp"))
        return {path.relative_to(self.root).as_posix(): path.read_bytes() for path in paths}

    def units(self) -> dict[str, list[str]]:
        """The .cpp files of each folder, the largest folder first.

        They are compiled together, since torch's headers cost more than most files do, even
        precompiled.
        """
        units: dict[str, list[str]] = {}
        for name in self.texts:
            if name.endswith(".cpp"):
                units.setdefault(posixpath.dirname(name) or ".", []).append(name)
        return dict(sorted(units.items(), key=lambda x: -sum(len(self.texts[n]) for n in x[1])))

    def digest_of_all(self) -> str:
        return digest(*(part for item in self.texts.items() for part in item))

    def digest_of(self, *names: str) -> str:
        """Covers the named files and every header of ours that they include."""
        reached: set[str] = set()
        waiting = list(names)
        while waiting:
            name = waiting.pop()
            if name in self.texts and name not in reached:
                reached.add(name)
                for found in map(os.fsdecode, _INCLUDE.findall(self.texts[name])):
                    beside = posixpath.join(posixpath.dirname(name), found)
                    waiting += [found, posixpath.normpath(beside)]
        return digest(*(part for name in sorted(reached) for part in (name, self.texts[name])))


def binary_path(sources: Sources) -> Path:
    return cache_root() / toolchain() / f"_C-{sources.digest_of_all()}.so"
