"""A comparison's rows: printed as they come, and kept as JSON for chart.py."""

import argparse
import json
import re
import statistics
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path

import torch

from snugllm.bench.roofline import Roofline

SNUG = "Snug"
_PACKAGES = {"torch", "triton", "transformers", "sglang", "flashinfer-python"}


@dataclass
class Row:
    group: str
    case: str
    floor: float  # µs, as the times are
    times: dict[str, float] = field(default_factory=dict)  # by engine, at its best setting
    notes: dict[str, str] = field(default_factory=dict)  # by engine

    def speed_ups(self) -> dict[str, float]:
        """Snug's speed over each other's, and over the floor's."""
        others = {"the floor": self.floor} | {name: time for name, time in self.times.items() if name != SNUG}
        return {name: time / self.times[SNUG] for name, time in others.items()} if SNUG in self.times else {}


def arguments(description: str, peers: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", nargs="*", choices=peers, default=[], help="run these too")
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help="run the cases that it finds")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here")
    return parser


class Results:
    def __init__(self, path: Path | None) -> None:
        self.roofline, self._path, self._rows = Roofline.measure("cuda"), path, []
        torch.cuda.empty_cache()
        installed = {each.name: each.version for each in metadata.distributions() if each.name in _PACKAGES}
        self._machine = {"gpu": torch.cuda.get_device_name(), **installed}
        print(*(f"{name} {value}" for name, value in self._machine.items()), sep=", ")
        print(f"It {self.roofline}.")

    def add(self, row: Row) -> None:
        print(f"{row.case}: floor {row.floor:,.1f} µs")
        for name, time in row.times.items():
            ratio = row.speed_ups().get(name)
            versus = f"Snug is {ratio:.2f} x" if ratio else ""
            print(f"  {name:13}{time:10,.1f} µs {row.floor / time:5.0%} of the floor  {versus:15} {row.notes[name]}")
        self._rows.append(row)
        if self._path:
            rows = list(map(asdict, self._rows))
            self._path.write_text(json.dumps({**self._machine, **asdict(self.roofline), "rows": rows}, indent=1) + "\n")

    def summarise(self) -> None:
        groups = defaultdict(list)
        for row in self._rows:
            for name, ratio in row.speed_ups().items():
                groups[row.group, name].append(ratio)
        for (group, name), ratios in groups.items():
            mean = statistics.geometric_mean(ratios)
            print(f"{group}, against {name}: geometric mean {mean:.2f} x of {len(ratios)}, least {min(ratios):.2f} x")
