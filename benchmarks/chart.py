"""The recipes' results as a picture."""

from pathlib import Path

from benchmarks.recipes import Results


def draw(results: Results, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.4 * len(results) + 0.7), layout="constrained")
    axes = figure.subplots()
    ratios = [ours / theirs for ours, _, theirs in results.values()]
    bars = axes.barh(list(results), ratios, color="#0b6e99")
    axes.bar_label(
        bars, [f"{ratio:.1f}x {peer}" for ratio, (_, peer, _) in zip(ratios, results.values(), strict=True)], padding=3
    )
    axes.axvline(1, color="#333", linewidth=1)
    axes.set(xlabel="prefetchd's images/s over the peer's, with 2 workers each", xlim=(0, 1.35 * max(ratios)))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=110)
