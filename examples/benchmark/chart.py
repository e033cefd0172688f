"""Draws the speed-up of each whole network over its peer, as an SVG bar chart.

Usage: python3 examples/benchmark/chart.py times.csv > docs/pictures/networks.svg
where times.csv is from `./run bench --csv times.csv` on an H100.
"""

import csv
import math
import sys
from pathlib import Path

# By workload and op.
NETWORKS = {
    ("fcn3", "network"): "FourCastNet 3",
    ("spunet", "network"): "SpUNet",
    ("ptv3", "network"): "Point Transformer V3",
    ("object", "classifier_train"): "PointNet++",
    ("schnet_forces_box", "schnet"): "SchNet, 20,000 atoms",
    ("schnet_forces_mol", "schnet"): "SchNet, 256 molecules",
    ("painn_box10k", "network"): "PaiNN, 10,000 atoms",
    ("painn_ethanol32", "network"): "PaiNN, 32 molecules",
    ("painn_ethanol1", "network"): "PaiNN, one molecule",
    ("mistral_window", "network"): "Decoder with a window",
    ("llama_decode", "network"): "Decoder, next token",
}
PASSES = (("fwd_ms", "Forward", "#8fb8de"), ("train_ms", "With backward", "#1f5c99"))
LEFT, TOP, PLOT_WIDTH, ROW, BAR = 170, 44, 480, 34, 13

Rows = dict[tuple[str, str], dict[str, str]]


def read_rows(path: Path) -> Rows:
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = {(row["workload"], row["op"]): row for row in csv.DictReader(file)}
    if missing := [",".join(key) for key in NETWORKS if key not in rows]:
        sys.exit(f"{path}: has no row for {missing[0]}")
    return rows


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{BAR}" fill="{colour}"/>'


def chart(ours: Rows, peers: Rows) -> str:
    speedups = {
        (key, column): float(peers[key][f"h100_{column}"]) / float(ours[key][column])
        for key in NETWORKS
        for column, _, _ in PASSES
        if peers[key][f"h100_{column}"]
    }
    unit = PLOT_WIDTH / math.ceil(max(speedups.values()))
    bottom = TOP + ROW * len(NETWORKS)
    size = f'width="{LEFT + PLOT_WIDTH + 50}" height="{bottom + 30}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for i, (_, name, colour) in enumerate(PASSES):
        parts += [bar(LEFT + 110 * i, 14, BAR, colour), text(LEFT + 110 * i + 19, 25, name)]
    for row, (key, name) in enumerate(NETWORKS.items()):
        parts.append(text(LEFT - 8, TOP + ROW * row + BAR + 4, name, "end"))
        for i, (column, _, colour) in enumerate(PASSES):
            if speedup := speedups.get((key, column)):
                y = TOP + ROW * row + BAR * i
                parts.append(bar(LEFT, y, unit * speedup, colour))
                parts.append(text(LEFT + unit * speedup + 4, y + 11, f"{speedup:.1f}x"))
    parity = f"M{LEFT + unit:.1f} {TOP - 6}V{bottom}"
    parts.append(f'<path d="{parity}" stroke="black" stroke-dasharray="3"/>')
    parts.append(text(LEFT + unit, bottom + 16, "The peer's speed", "middle"))
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    times = read_rows(Path(sys.argv[1]))
    if not all("H100" in row["device"] for row in times.values()):
        sys.exit(f"{sys.argv[1]}: the peers were timed on an H100, so these rows must be too")
    print(chart(times, read_rows(Path(__file__).with_name("bars.csv"))))
