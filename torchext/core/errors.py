"""Our errors. torch raises `RuntimeError` for most mistakes in a call, so ours are that as well."""

import builtins


class ValueError(builtins.ValueError, RuntimeError):
    pass


class TypeError(builtins.TypeError, RuntimeError):
    pass


class AbandonRun(BaseException):
    """Ends a run whose examples disagree. Not an `Exception`, so that user code lets it pass."""
