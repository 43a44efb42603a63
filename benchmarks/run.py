"""Times each workload beside its peer, and prints a table of ratios."""

import argparse
import importlib
import os
import statistics
import warnings

import torch
from harness import measure, peak_bytes
from workloads import OPTIONAL, WORKLOADS

for _more in (
    "paths",
    "fused",
    "real_programs",
    "language_model",
    "clipping",
    "statistics_of_gradients",
    "attention",
    "ensembles",
    "compiled",
    "sizes",
):
    importlib.import_module(_more)


# The chart's bars, by the end of each workload's title: one for each main use, and the losses.
HEADLINES = {
    "vmap(torch.sin), 8x4": "One small call of vmap",
    "Per-sample gradients, 2 Transformer layers, batch 64": "Per-sample gradients, Transformer",
    "LSTM 32 to 64, length 32, batch 64": "Per-sample gradients, LSTM",
    "padded to 32, against Opacus": "Clipped gradients, Llama",
    "dopri5 on 256 oscillators": "An unmodified ODE solver",
    "calls NumPy, 256 examples": "A function that calls NumPy",
    "64 small CNNs, 32 images of 8x8": "An ensemble of 64 small CNNs",
    "on 6 frozen layers of 1,024, 16 rows": "16 adapters on one base",
    "8 Transformers of 128, 64 x 128 tokens": "An ensemble of 8 larger Transformers",
    "training step, 4 layers of 512, 256 rows": "A training step under autocast",
}


def duration(seconds: float) -> str:
    # Below 999.5, three digits need no exponent.
    for unit, scale in (("µs", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def draw(ratios: dict[str, float], path: str) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.3 * len(ratios) + 0.7), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios.values()], padding=2, fontsize=10)
    axes.set(xscale="log", xlabel="times as fast as the peer", ylim=(len(ratios) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.15)
    axes.use_sticky_edges = False
    axes.tick_params(labelsize=10)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="*", help="run only workloads with one of these in the title"
    )
    parser.add_argument("--all", action="store_true", help="add other sizes and compiled code")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=4, help="time for each workload")
    parser.add_argument("--scale", type=int, default=1, help="multiplies each batch")
    parser.add_argument("--chart", metavar="FILE", help="also draw the ratios (needs matplotlib)")
    options = parser.parse_args()
    if options.device != "cpu":
        torch.set_default_device(options.device)
    # torch's notes on its own fallback, and on how Opacus works.
    warnings.filterwarnings("ignore", "There is a performance drop|Full backward hook")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")

    print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads\n")
    print("| Workload | torchext | Peer | Ratio | Target | Peak memory, over the peer's | Others |")
    print("|---|---|---|---|---|---|---|")
    ratios, of_programs = {}, []
    for title, build in WORKLOADS.items():
        usual = options.all or title not in OPTIONAL
        if not (any(word in title for word in options.words) if options.words else usual):
            continue
        torch.manual_seed(0)
        contest = build(options.scale)
        times = measure(contest, options.seconds)
        ours, peer = times.pop("torchext"), times.pop(contest.peer_name)
        labels = [label for end, label in HEADLINES.items() if title.endswith(end)]
        for label in [title] if options.words else labels:
            ratios[f"{label}, against {contest.peer_name}"] = peer / ours
        if title.startswith("Program: "):
            of_programs.append(peer / ours)
        target = "" if contest.target is None else f"{contest.target:.3g}"
        cells = [
            title,
            duration(ours),
            f"{contest.peer_name} {duration(peer)}",
            f"{peer / ours:.2f}",
            target + (" (missed)" if peer / ours < (contest.target or 0) else ""),
            # The profiler does not see JAX's memory.
            f"{peak_bytes(contest.ours) / peak:.2f}" if (peak := peak_bytes(contest.peer)) else "",
            ", ".join(f"{name} {duration(seconds)}" for name, seconds in times.items()),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    if of_programs:
        print(f"\nThe median ratio of the programs is {statistics.median(of_programs):.2f}.")
    if options.chart:
        draw(ratios, options.chart)


if __name__ == "__main__":
    main()
