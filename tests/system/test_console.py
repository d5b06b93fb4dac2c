"""Each program runs in a process of its own, since pytest configures logging."""

import subprocess
import sys

import pytest

PROGRAM = """
import logging
from snugllm.system.console import *
{before}
with notices_by_default(), progress_bar("Loading", 1):
    logging.getLogger("snugllm.planner").info("[bold]100%s[/bold] :smile:")
{between}
logging.getLogger("snugllm.text").warning("Careful.")
"""
NOTICE = "[bold]100%s[/bold] :smile:"
TO_STDOUT = "import sys; logging.basicConfig(stream=sys.stdout, format='%(message)s', level={})"
OWN_HANDLER = "import sys; logging.getLogger('snugllm').addHandler(logging.StreamHandler(sys.stdout))"


@pytest.mark.parametrize(
    ("before", "between", "stdout", "stderr"),
    [
        ("", "", [], [NOTICE, "Loading", "Warning: Careful."]),
        (TO_STDOUT.format("'INFO'"), "", [NOTICE, "Careful."], ["Loading"]),
        (TO_STDOUT.format("'ERROR'"), "", [], ["Loading"]),
        ("", TO_STDOUT.format("'INFO'"), ["Careful."], [NOTICE, "Loading"]),
        (OWN_HANDLER, "", ["Careful."], ["Loading"]),
        ("logging.getLogger('snugllm').setLevel('WARNING')", "", [], ["Warning: Careful."]),
        ("show_notices(); logging.basicConfig()", "", [], [NOTICE, "Loading", "Warning: Careful."]),
        ("show_notices(); be_quiet()", "", [], []),
    ],
    ids=["unconfigured", "routed", "silenced", "configured later", "own handler", "own level", "command", "follower"],
)
def test_a_notice_shows_once_where_the_program_wants_it(before, between, stdout, stderr):
    program = PROGRAM.format(before=before, between=between)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == stdout
    assert ["Loading" if line.startswith("Loading") else line for line in done.stderr.splitlines()] == stderr
