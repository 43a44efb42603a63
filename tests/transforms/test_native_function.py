"""A C++ Function that is called directly is right in the innermost derivative, and else raises."""

import os
from pathlib import Path

import ninja
import torch
from expecttest import assert_expected_inline
from oracles import gradient, message_of
from torch.testing import assert_close
from torch.utils import cpp_extension

from torchext import grad, vmap
from torchext.build import extension_flags


def test_a_function_called_directly(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", ninja.BIN_DIR, prepend=os.pathsep)
    cpp_extension.load(
        "torchext_native_function",
        [str(Path(__file__).with_name("native_function.cpp"))],
        build_directory=str(tmp_path),
        is_python_module=False,
        **extension_flags(),
    )
    cube = torch.ops.torchext_native_function.cube

    def f(x):
        return (cube(x).exp() + x).sum()

    def mapped(x):
        return (vmap(cube)(x) + x).sum()

    for x in (torch.rand(3), torch.rand(3, requires_grad=True)):
        assert_close(grad(f)(x), gradient(f)(x))
        assert_close(vmap(grad(f))(x), gradient(f)(x))
        assert_close(vmap(cube)(x), x**3)
        for outer in (grad, gradient):
            for inner in (mapped, lambda x: grad(f)(x).sum(), lambda x: vmap(grad(f))(x).sum()):
                assert "was called directly" in message_of(outer(inner), x)
    assert_expected_inline(
        message_of(grad(mapped), x),
        """RuntimeError: vmap: torch::autograd::CppNode<example::Cube> is a C++ autograd Function that was called directly, so no derivative outside the transform can see it. Register it as the autograd kernel of an operator.""",
    )
