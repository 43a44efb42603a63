"""Mistakes in a call. torch raises `RuntimeError` for most of them, so ours are that as well."""

import builtins


class ValueError(builtins.ValueError, RuntimeError):
    pass


class TypeError(builtins.TypeError, RuntimeError):
    pass
