"""The README's picture."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

_COLOURS = ("#2f72d6", "#e0a63f")


def draw(ratios: dict[str, dict[str, float]], path: Path) -> None:
    """``ratios`` has, by database and by work, how many times as fast as the best peer we are."""
    works = list(next(iter(ratios.values())))
    figure = Figure(figsize=(8, 0.42 * len(works) + 1.1), layout="constrained")
    axes = figure.subplots()
    for number, (backend, by_work) in enumerate(ratios.items()):
        places = [at + 0.38 * number - 0.19 for at in range(len(works))]
        values = [by_work[work] for work in works]
        bars = axes.barh(places, [value - 1 for value in values], 0.36, 1, color=_COLOURS[number], label=backend)
        axes.bar_label(bars, [f"{value:.2g}×" for value in values], padding=3, fontsize=8)
    axes.set_xscale("log", base=2)
    axes.set_xlim(1 / 16, 16)
    axes.set_xticks([1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8], ["⅛×", "¼×", "½×", "level", "2×", "4×", "8×"])
    axes.set_yticks(range(len(works)), works)
    axes.invert_yaxis()
    axes.axvline(1, color="#555", linewidth=0.8)
    axes.set_title("Speed against the fastest peer for each work, at 1,000 messages", loc="left", fontsize=11)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    axes.legend(frameon=False, loc="lower right")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "transcript-store"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
