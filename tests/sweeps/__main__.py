"""Prints how much of PyTorch batches, or has right derivatives, under torchext and torch.func."""

import argparse
import functools
import multiprocessing
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import torch

import torchext
from sweeps import batching, layers, modes, poison, samples
from sweeps.verdicts import Verdict

CONTENDERS = {"torchext": torchext, "torch.func": torch.func}
TITLES = {
    "vmap": "Operators, vmap",
    "vmap(grad)": "Operators, vmap(grad)",
    "backward": "Operators, vmap then backward",
    "modules": "Modules, per-sample and ensemble gradients",
    "derivatives": "Operators, first and second derivatives",
    "outer": "Operators, differentiated by an outer level",
    "autocast": "Operators, vmap under autocast",
    "autocast(grad)": "Operators, derivatives under autocast",
    "poison": "Operators, beside an example of NaN or inf",
    "poison(layers)": "Modules and shortcuts, beside such an example",
}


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


def summary(results):
    counts = Counter(verdict for verdict, _ in results.values())
    total, good = len(results) - counts[Verdict.UNTESTED], counts[Verdict.VECTORIZED]
    rest = ", ".join(f"{counts[v]} {v.name.lower()}" for v in Verdict if v > Verdict.VECTORIZED)
    return f"{good} of {total} ({good / max(total, 1):.1%}); {rest}; {counts[Verdict.UNTESTED]} untested"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="+", choices=TITLES)
    parser.add_argument("--only", nargs="+", help="entries to run, by name")
    parser.add_argument("--limit", type=int, help="samples for each entry (default: all)")
    parser.add_argument("--no-peer", action="store_true", help="leave out torch.func")
    parser.add_argument("--jobs", type=int, help="processes (default: one for each core)")
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # The samples include deprecated calls.
    table, failed = [], False
    for sweep in options.sweeps:
        names = [name for name in entries(sweep) if not options.only or name in options.only]
        # The poison sweeps set our switches and call `example_grads`, which the peer lacks.
        alone = options.no_peer or sweep.startswith("poison")
        for contender in ["torchext"] if alone else CONTENDERS:
            job = functools.partial(check, contender, sweep, options.limit)
            # Unlike a `Pool`, this raises if a worker crashes.
            with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
                results = dict(zip(names, pool.map(job, names, chunksize=4)))
            table.append(f"{TITLES[sweep]:<46}{contender:<12}{summary(results)}")
            print(table[-1], file=sys.stderr, flush=True)
            for name, (verdict, detail) in results.items():
                if contender == "torchext" and verdict > Verdict.VECTORIZED:
                    print(f"{sweep}: {name} {verdict.name.lower()}: {detail}", flush=True)
                    failed |= verdict == Verdict.WRONG
    print("", *table, sep="\n")
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
