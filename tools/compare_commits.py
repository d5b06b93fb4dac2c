"""Show how the plans, launches and logits of two commits differ, or those of a commit and the working tree.

    python -m tools.compare_commits OLD [NEW]

It needs no GPU. Each line is one cause, with its largest example and the cases that show it. The exit status is 1 if
anything differs. Recordings are kept by source, so a side is recorded once. Delete the cache after upgrading a package.
"""

import argparse
import re
import sys
from collections import defaultdict
from pathlib import Path
from textwrap import shorten
from typing import get_args

from tools.comparison.case import Kind
from tools.comparison.cases import list_cases
from tools.comparison.differences import Difference, compare, failure
from tools.comparison.sides import ROOT, record_side


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old", help="a commit")
    parser.add_argument("new", nargs="?", help="another commit; the working tree by default")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=get_args(Kind),
        default=get_args(Kind),
        help="logits on the CPU; plans with their memory and launches; or the plans whose kernels are compiled",
    )
    parser.add_argument("--cases", default="", metavar="REGEX", help="only these, as in 'mixtral|fp8.*h100'")
    parser.add_argument("--configs", type=Path, metavar="FOLDER", help="also plan each JSON config here, on 8 H200s")
    parser.add_argument("--compile-all", action="store_true", help="compile every plan for a GPU, and not only three")
    parser.add_argument("--cache", type=Path, default=ROOT / "build" / "compare", metavar="FOLDER")
    parser.add_argument("--verbose", action="store_true", help="list every case of each cause")
    return parser.parse_args()


def summarise(cause: str, found: list[tuple[str, Difference]]) -> str:
    """Return the line of one cause. `found` has its differences, each with the title of its case."""
    line = shorten(cause, 200)
    kernels = dict.fromkeys(difference.kernel for _, difference in found if difference.kernel)
    if kernels:
        line += f" [{', '.join(kernels)}]"
    title, largest = max(found, key=lambda each: each[1].size)
    if largest.example:
        line += f": {shorten(largest.example, 200)}"
    others = len({title for title, _ in found}) - 1
    return f"{line} (in {title} and {others} more)" if others else f"{line} (in {title})"


def main() -> int:
    arguments = parse_arguments()
    cache = arguments.cache.resolve()
    cases = []
    for case in list_cases(cache / "models", configs=arguments.configs, compile_all=arguments.compile_all):
        if case.kind in arguments.only and re.search(arguments.cases, case.title):
            cases.append(case)
    if not cases:
        sys.exit("No case is left by --only and --cases.")
    old = record_side(arguments.old, cases, cache)
    new = record_side(arguments.new, cases, cache)

    by_cause = defaultdict(list)
    differing = set()
    for case in cases:
        for difference in compare(case.kind, old=old[case.title], new=new[case.title]):
            by_cause[difference.cause].append((case.title, difference))
            differing.add(case.title)
    for cause, found in sorted(by_cause.items()):
        print(summarise(cause, found))
        if arguments.verbose:
            for line in dict.fromkeys(f"    {title}: {each.kernel or ''} {each.example}" for title, each in found):
                print(line)

    unchecked = [title for title in old if failure(old[title]) and failure(new[title])]
    print(f"{len(differing)} of {len(cases)} cases differ. Neither side runs {len(unchecked)}.")
    if arguments.verbose:
        for title in unchecked:
            print(f"    {title}: {failure(new[title])}")
    return 1 if differing else 0


if __name__ == "__main__":
    sys.exit(main())
