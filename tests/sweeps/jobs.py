"""Runs the entries of a sweep in processes of their own."""

import contextlib
import functools
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import devices
import torch

import torchext
from sweeps import batching, layers, modes, poison, samples
from sweeps.verdicts import Verdict

CONTENDERS = {"torchext": torchext, "torch.func": torch.func}


@functools.cache
def entries(sweep):
    if sweep == "poison(layers)":
        return layers.entries()
    return batching.modules() if sweep == "modules" else samples.operators()


def check(contender, sweep, limit, name):
    torch.set_num_threads(1)
    fx, info = CONTENDERS[contender], entries(sweep)[name]
    if sweep == "poison":
        return poison.check_operator(info, limit)
    if sweep == "poison(layers)":
        return poison.check_layer(name, limit)
    if sweep == "modules":
        return batching.check_module(fx, info, limit)
    return modes.check_operator(fx, sweep, info, limit)


def checked_alone(job, name):
    result = job(name)
    if devices.is_lost():
        os._exit(1)
    return result


def run_all(job, names, workers):
    """A worker that crashes or loses its device fails its own entry, and the rest go on."""
    # A forked process cannot use CUDA.
    context = multiprocessing.get_context("fork" if devices.DEVICE == "cpu" else "spawn")
    results, local = {}, threading.local()

    def run(name):
        if not hasattr(local, "pool"):
            local.pool = stack.enter_context(ProcessPoolExecutor(1, context))
        try:
            results[name] = local.pool.submit(checked_alone, job, name).result()
        except BrokenProcessPool:
            results[name] = Verdict.WRONG, "its process has crashed, or lost the device"
            del local.pool

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(workers or os.cpu_count()) as threads:
        list(threads.map(run, names))
    return {name: results[name] for name in names}
