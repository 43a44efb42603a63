"""Prints how much of PyTorch batches, or has right derivatives, under torchext and torch.func."""

import argparse
import functools
import sys
import warnings
from collections import Counter

from sweeps.jobs import CONTENDERS, check, entries, run_all
from sweeps.verdicts import Verdict

TITLES = {
    "vmap": "Operators, vmap",
    "vmap(grad)": "Operators, vmap(grad)",
    "backward": "Operators, vmap then backward",
    "modules": "Modules, per-sample and ensemble gradients",
    "derivatives": "Operators, first and second derivatives",
    "outer": "Operators, differentiated by an outer level",
    "autocast": "Operators, vmap under autocast",
    "autocast(grad)": "Operators, derivatives under autocast",
    "waits": "Operators, with no wait for the device",
    "poison": "Operators, beside an example of NaN or inf",
    "poison(layers)": "Modules and shortcuts, beside such an example",
}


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
        # These set our switches or call `example_grads`, which the peer lacks.
        alone = options.no_peer or sweep.startswith(("poison", "waits"))
        for contender in ["torchext"] if alone else CONTENDERS:
            job = functools.partial(check, contender, sweep, options.limit)
            results = run_all(job, names, options.jobs)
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
