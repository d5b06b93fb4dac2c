"""Draw the benchmarks' results as one SVG: each engine's share of the floor, in every case that a peer ran too.

python benchmarks/chart.py end_to_end.json moe_layer.json attention.json > docs/performance.svg
"""

import argparse
import json
from collections.abc import Iterator
from html import escape
from itertools import groupby
from pathlib import Path

from results import SNUG, Row

COLOURS = {
    SNUG: "#0072b2",
    "vLLM": "#d55e00",
    "SGLang": "#e69f00",
    "FlashInfer": "#009e73",
    "cuDNN": "#cc79a7",
    "transformers": "#777",
}
LEFT, SCALE, COLUMN, LINE, TOP = 250, 360, 80, 19, 76
COLUMNS = LEFT + SCALE + 30  # where the ratios start
LOSS = 'fill="#c00" font-weight="bold"'


def text(x: float, y: float, words: str, style: str = "", anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y + 4:.0f}" text-anchor="{anchor}" {style}>{escape(words)}</text>'


def dot(x: float, y: float, engine: str) -> str:
    return f'<circle cx="{x:.0f}" cy="{y}" r="{5 if engine == SNUG else 4}" fill="{COLOURS[engine]}"/>'


def case(row: Row, y: int, peers: list[str]) -> Iterator[str]:
    yield text(20, y, row.case)
    yield f'<path d="M{LEFT} {y}h{SCALE}" stroke="#eee"/>'
    yield from (dot(LEFT + SCALE * row.floor / row.times[name], y, name) for name in COLOURS if name in row.times)
    for column, peer in enumerate(peers, 1):
        if ratio := round(row.speed_ups().get(peer, 0), 2):
            yield text(COLUMNS + column * COLUMN - 10, y, f"{ratio:.2f}", LOSS if ratio < 1 else "", "end")


def chart(rows: list[Row], gpu: str) -> Iterator[str]:
    engines = [name for name in COLOURS if any(name in row.times for row in rows)]
    peers, groups = engines[1:], [(name, list(each)) for name, each in groupby(rows, lambda row: row.group)]
    width, height = COLUMNS + COLUMN * len(peers), TOP + LINE * (len(rows) + len(groups))
    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" style="font:12px sans-serif">'
    yield f'<rect width="{width}" height="{height}" fill="#fff"/>'
    for index, engine in enumerate(engines):
        yield dot(16 + 100 * index, 14, engine) + text(26 + 100 * index, 14, engine)
    yield text(LEFT + SCALE / 2, 38, f"Share of the floor on one {gpu}", anchor="middle")
    yield text(width - 10, 38, "Snug's speed over", anchor="end")
    for percent in range(0, 101, 25):
        x = LEFT + SCALE * percent // 100
        yield f'<path d="M{x} 66V{height}" stroke="#ccc"/>' + text(x, 56, f"{percent}%", anchor="middle")
    yield from (text(COLUMNS + column * COLUMN - 10, 56, peer, anchor="end") for column, peer in enumerate(peers, 1))
    lines = iter(range(TOP, height, LINE))
    for name, members in groups:
        yield text(10, next(lines), name, 'font-weight="bold"')
        for row in members:
            yield from case(row, next(lines), peers)
    yield "</svg>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="from the benchmarks' --json")
    runs = [json.loads(file.read_text()) for file in parser.parse_args().files]
    if len(gpus := {run["gpu"] for run in runs}) > 1:
        parser.error(f"These ran on different GPUs: {', '.join(gpus)}.")
    rows = [Row(**row) for run in runs for row in run["rows"]]
    print(*chart([row for row in rows if row.peers], *gpus), sep="\n")


if __name__ == "__main__":
    main()
