"""Draw the training table of recorded results as an SVG chart, with a panel for each device."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

import report
import results
import tables

# The background is transparent, so each colour has to be legible on white and on near-black.
INK, BAR, MEAN = "#767f8a", "#2f81f7", "#c9700a"
STYLE = {
    "font.size": 10,
    "svg.hashsalt": "trestle",  # The same results give the same file.
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], INK),
}


def speed_ups(device: str, records: list[results.Record]) -> dict[str, float]:
    """By label, for the rows whose two sides ran together and in full."""
    found = {}
    for row in tables.tables(device, [])[0].rows:
        comparison = results.Comparison.of(row, records)
        ratio, best = comparison.speed_up(), comparison.best()
        if ratio and best and not comparison.doubts():
            found[f"{row.network} ({row.batch}) vs {best['side']}"] = ratio
        elif comparison.ours:
            print(f"left out {device} {row.network}: {'; '.join(comparison.doubts()) or 'no peer ran'}")
    return found


def draw(axes: Axes, title: str, ratios: dict[str, float]) -> None:
    values = [*ratios.values(), results.geometric_mean(list(ratios.values()))]
    bars = axes.barh([*ratios, "geometric mean"], values, 0.65, color=[BAR] * len(ratios) + [MEAN])
    axes.bar_label(bars, fmt="%.2fx", padding=4, fontweight="bold")
    axes.axvline(1, color=INK, linestyle="--", linewidth=1)
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()
    records = results.read(options.results)
    panels = {device: ratios for device in ("cuda", "cpu") if (ratios := speed_ups(device, records))}
    if not panels:
        parser.error("these results have no complete row of the training table")
    plt.rcParams.update(STYLE)
    figure, grid = plt.subplots(
        len(panels), figsize=(7.5, 0.4 + 2.1 * len(panels)), sharex=True, squeeze=False, layout="constrained"
    )
    for (axes,), (device, ratios) in zip(grid, panels.items(), strict=True):
        draw(axes, f"{report.hardware(device, records)}; {tables.PRECISIONS[device]}", ratios)
    axes.set_xlabel("Training steps a second, as a multiple of the fastest peer's")
    figure.savefig(options.output, transparent=True, metadata={"Date": None})


if __name__ == "__main__":
    main()
