"""A GPU's backward passes run on a thread of the device's. This has a CPU's do the same."""

import ctypes
import threading

import torch


def _python_thread():
    if threading.current_thread() is not threading.main_thread():
        # A device's thread keeps its Python state. One of the pool would drop it after each call,
        # and any exception with it.
        ctypes.pythonapi.PyGILState_Ensure()
    return threading.get_ident()


def as_on_a_gpu(body):
    """Returns `body()`, with each backward pass that it starts sent to another thread.

    The engine does that once reentrant passes are nested too deep, so this nests them until it does.
    """
    outcome = {}

    def backward_calling(hook):
        with torch.enable_grad():
            root = torch.ones((), requires_grad=True).clone()
        root.register_hook(hook)
        root.backward()

    def nest(_=None):
        threads = []
        backward_calling(lambda _: threads.append(_python_thread()))
        if threads == [threading.get_ident()]:
            return backward_calling(nest)
        try:
            with torch.enable_grad():
                outcome["result"] = body()
        except BaseException as error:
            outcome["error"] = error

    nest()
    if "error" in outcome:
        raise outcome.pop("error")
    return outcome["result"]
