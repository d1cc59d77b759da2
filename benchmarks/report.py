"""Results, as Markdown tables."""

from collections.abc import Iterable, Mapping

OURS = "prefetchd"
CACHED = "prefetchd, from the second epoch"


def table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    cells = [list(headings), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(*(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells), "", sep="\n", flush=True)


def at_least(figure: float, target: float, unit: str = "") -> str:
    return f"{target:,g}{unit} or more: {'met' if figure >= target else 'missed'}"


def under(figure: float, target: float, unit: str = "") -> str:
    return f"under {target:,g}{unit}: {'met' if figure < target else 'missed'}"


def standings(rates: Mapping[str, float], targets: Mapping[str, float], ours: str = OURS) -> None:
    """`targets` has the least ratio of ours to each peer's rate."""
    rows = []
    for name, rate in sorted(rates.items(), key=lambda item: -item[1]):
        ratio = rates[ours] / rate
        target = at_least(ratio, targets[name], "x") if name in targets else ""
        rows.append([name, f"{rate:,.0f}", f"{ratio:.2f}x" * (name != ours), target])
    table(["Loader", "Images/s", f"Ratio of {ours}", "Target"], rows)
