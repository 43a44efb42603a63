import itertools
import os
import shlex
import subprocess
from pathlib import Path

import pytest
import torch
from devices import BACKEND

import torchext

_numbers = itertools.count()


@pytest.fixture(autouse=True, params=["nothing", "warn"], ids="torch={}".format)
def torch_setting(request):
    before = torch._C._get_autograd_fallback_mode()
    torch._C._set_autograd_fallback_mode(request.param)
    yield request.param
    after = torch._C._get_autograd_fallback_mode()
    torch._C._set_autograd_fallback_mode(before)
    assert after == request.param


@pytest.fixture(params=["nothing", "warn", "error"])
def mode(request):
    with torchext.autograd_fallback_mode(request.param):
        yield request.param


@pytest.fixture
def lib():
    with torch.library._scoped_library("fallback_test", "FRAGMENT") as library:
        yield library


@pytest.fixture
def define(lib):
    def define(kernel, signature="(Tensor x) -> Tensor", key=BACKEND, name=None):
        name = name or f"op{next(_numbers)}"
        lib.define(name + signature)
        lib.impl(name, kernel, key)
        return getattr(torch.ops.fallback_test, name).default

    return define


@pytest.fixture(scope="session")
def native(tmp_path_factory):
    root = Path(torch.__file__).parent
    binary = tmp_path_factory.mktemp("native") / "native_op.so"
    subprocess.run(
        [
            *shlex.split(os.environ.get("CXX", "c++")),
            *("-std=c++20", "-O0", "-shared", "-fPIC", f"-isystem{root / 'include'}"),
            f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
            *(Path(__file__).with_name("native_op.cpp"), "-o", binary),
            *(f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"),
        ],
        check=True,
    )
    torch.ops.load_library(binary)
    return torch.ops.fallback_native
