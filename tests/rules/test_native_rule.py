import os
from pathlib import Path

import ninja
import torch
from oracles import check_map
from torch.utils import cpp_extension

from torchext.build import extension_flags


def test_a_rule_from_another_library(no_loop, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", ninja.BIN_DIR, prepend=os.pathsep)
    cpp_extension.load(
        "torchext_native_rule",
        [str(Path(__file__).with_name("native_rule.cpp"))],
        build_directory=str(tmp_path),
        is_python_module=False,
        **extension_flags(),
    )
    check_map(torch.ops.torchext_native_rule.centre, torch.randn(2, 3, 4), in_dims=1)
