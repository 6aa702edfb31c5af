"""Results as a picture. It needs matplotlib, the `plot` extra."""

from __future__ import annotations

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from .report import describe_run
from .results import Results
from .settings import IMPLEMENTATIONS

# Ours in blues, eager transformers in greys, the graph baselines in oranges and reds.
_BLUES, _GREYS = ("#08519c", "#4292c6", "#9ecae1"), ("#636363", "#bdbdbd")
_SHADES = *_BLUES, *_GREYS, "#e6550d", "#fdae6b", "#a50f15", "#fb6a4a"
COLOURS = dict(zip(IMPLEMENTATIONS, _SHADES, strict=True))


def check_plot_path(path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot cannot write {path}; end the name in .png, .svg or .pdf")


def draw(results: Results) -> Figure:
    """A bar's length is its share of the roofline, so that workloads of any size fit one axis."""
    workloads = results["workloads"]
    names = [n for n in IMPLEMENTATIONS if any(n in w["contenders"] for w in workloads.values())]
    pitch = len(names) + 1
    figure = Figure(figsize=(9, 1.8 + 0.17 * pitch * len(workloads)), layout="constrained")
    axes = figure.subplots()
    for slot, name in enumerate(names):
        rows = {
            index * pitch + slot: workload["contenders"][name]
            for index, workload in enumerate(workloads.values())
            if name in workload["contenders"]
        }
        shares = [row["floor_share"] for row in rows.values()]
        bars = axes.barh(list(rows), shares, height=0.9, color=COLOURS[name], label=name)
        labels = [f"{row['ms']:,.{2 if row['ms'] < 100 else 0}f} ms" for row in rows.values()]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.set_yticks(
        [index * pitch + (len(names) - 1) / 2 for index in range(len(workloads))],
        [f"{name}\n{workload['tokens']:,.0f} tokens" for name, workload in workloads.items()],
    )
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.margins(x=0.1, y=0.02)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    rate = f"{results['matrix_tflops']:.3g} TFLOP/s"
    axes.set_xlabel(f"Share of the measured matrix rate, {rate} (longer is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(describe_run(results), fontsize=10, wrap=True)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure
