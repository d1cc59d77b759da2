"""A race's result as a picture."""

from collections.abc import Mapping
from pathlib import Path


def draw(rates: Mapping[str, float], file: Path) -> None:
    from matplotlib.figure import Figure

    names = sorted(rates, key=rates.__getitem__)
    colours = [
        "#0b6e99" if name.startswith("prefetchd") else "#d9d9d9" if name == "floor" else "#999" for name in names
    ]
    figure = Figure(figsize=(8, 0.3 * len(names) + 0.7), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(names, [rates[name] for name in names], color=colours), fmt="%.0f", padding=3)
    axes.set_xlabel("images/s with 2 workers")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=110)
