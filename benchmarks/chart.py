"""The recipes' results as a picture."""

from pathlib import Path

from benchmarks.recipes import Results


def draw(results: Results, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.6 * len(results) + 0.7), layout="constrained")
    axes = figure.subplots()
    for offset, column, colour, label in (
        (-0.2, 0, "#8bbbd1", "without the picture cache"),
        (0.2, 1, "#0b6e99", "from the second epoch"),
    ):
        ratios = [result[column] / result[3] for result in results.values()]
        bars = axes.barh([row + offset for row in range(len(results))], ratios, 0.38, color=colour, label=label)
        axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios], padding=3)
    axes.set_yticks(range(len(results)), [f"{name}\nagainst {result[2]}" for name, result in results.items()])
    axes.legend(frameon=False, loc="upper right")
    axes.axvline(1, color="#333", linewidth=1)
    axes.set(xlabel="prefetchd's images/s over the peer's, with 2 workers each", xlim=(0, 1.35 * max(ratios)))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=110)
