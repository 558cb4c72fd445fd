"""Draw the README's chart from the times that ``encoder.py --json`` wrote.

python benchmarks/chart.py TIMES.json docs/encoder.svg
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def colour(name: str) -> str:
    """Ours are blue, and int8 is dark."""
    light, dark = ("#6baed6", "#08519c") if name.startswith("ragged") else ("#bdbdbd", "#636363")
    return dark if "int8" in name else light


def main(times: str, picture: str) -> None:
    results = json.loads(Path(times).read_text())
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ragged", "font.size": 9})
    size = (1.2 + 2 * len(results), 3.2)
    figure, _ = plt.subplots(1, len(results), figsize=size, sharex=True, sharey=True)
    for panel, (title, seconds) in zip(figure.axes, results.items()):
        names = [name for name in reversed(seconds) if not name.startswith("floor")]
        names.sort(key=lambda name: "int8" not in name)
        speeds = [seconds["eager"] / seconds[name] for name in names]
        bars = panel.barh(names, speeds, color=list(map(colour, names)))
        panel.bar_label(bars, fmt="%.1fx", padding=2)
        panel.set(title=title.replace(", ", ",\n"), xticks=[], xmargin=0.25)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("all-MiniLM-L6-v2: speed relative to eager", fontsize=9)
    figure.tight_layout()
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
