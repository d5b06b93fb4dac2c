"""This writes what `snug tune` found as text for people."""

from collections.abc import Collection
from pathlib import Path

from snugllm.cli.explain import launch_title, tile_text
from snugllm.cli.report import wrapped
from snugllm.cli.tune.session import Tuned


def tuning_report(results: Collection[Tuned], file: Path) -> str:
    gains = sorted((each for each in results if each.winner), key=lambda each: -each.speed_up)
    lines = [f"{len(gains)} of {len(results)} launches have a faster tile than their default."]
    for default, winner, speed_up in gains:
        assert winner
        changed = {name: value for name, value in winner.items() if value != default.tile[name]}
        was = tile_text({name: default.tile[name] for name in changed})
        lines.append(launch_title(default))
        lines.append(wrapped(f"{speed_up:.2f} x: {tile_text(changed)}, not {was}", indent="    ", hanging="  "))
    if gains:
        lines.append(f"Later plans take them from {file}.")
    return "\n".join(lines)
