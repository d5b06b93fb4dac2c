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

from snugllm.kernels.roofline import Roofline

SNUG = "Snug"
_PACKAGES = {"torch", "triton", "transformers", "sglang", "flashinfer-python"}


@dataclass
class Row:
    group: str
    case: str
    floor: float  # µs, as the times are
    times: dict[str, float] = field(default_factory=dict)  # by engine, at its best setting
    notes: dict[str, str] = field(default_factory=dict)  # by engine

    @property
    def peers(self) -> dict[str, float]:
        return {name: time for name, time in self.times.items() if not name.startswith(SNUG)}

    def speed_ups(self, ours: str = SNUG) -> dict[str, float]:
        """The speed of Snug, with one of its settings, over each peer's and the floor's."""
        others = {"the floor": self.floor} | self.peers
        if len(self.peers) > 1:
            others["the best peer"] = min(self.peers.values())
        return {name: time / self.times[ours] for name, time in others.items()} if ours in self.times else {}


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
            versus = f"Snug is {time / row.times[SNUG]:.2f} x" if name != SNUG and SNUG in row.times else ""
            print(f"  {name:17}{time:10,.1f} µs {row.floor / time:5.0%} of the floor  {versus:15} {row.notes[name]}")
        self._rows.append(row)
        if self._path:
            rows = list(map(asdict, self._rows))
            self._path.write_text(json.dumps({**self._machine, **asdict(self.roofline), "rows": rows}, indent=1) + "\n")

    def summarise(self) -> None:
        groups = defaultdict(list)
        for row in self._rows:
            for ours in (name for name in row.times if name not in row.peers):
                for name, ratio in row.speed_ups(ours).items():
                    groups[f"{row.group}: {ours} against {name}"].append(ratio)
        for group, ratios in groups.items():
            mean = statistics.geometric_mean(ratios)
            print(f"{group}: geometric mean {mean:.2f} x of {len(ratios)}, least {min(ratios):.2f} x")
