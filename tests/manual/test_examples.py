"""The examples of the README and of the guides run, each page's from top to bottom, as a reader would run them.

The guides are the pages that the README lists under that heading. These of their blocks are run:

- A `python` block is run whole. So are those of the reference pages in `WITH_PYTHON`.
- Of an `sh` block, every command is run whose program is `snug` or `curl`. Any other program must be in `NOT_RUN`.
- In a `console` block, the command is run, and must print each of the lines below it. Their figures may differ.

Models are replaced as `STAND_INS` says, so nothing needs a GPU or a large download: SmolLM2 stands for a model in
safetensors, and a small one with random weights for one in GGUF. A name without an owner, such as `gpt-oss-120b`, is
a folder that holds only the model's config. A server gets a free port in place of 8000.
"""

import json
import re
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import tree_sitter
import tree_sitter_bash

from tests.support.checkpoints import SMOLLM2, changed, save_random
from tests.support.gguf_files import save_gguf
from tests.support.manual import DOCS, README, ROOT, find, links, parse, section
from tests.support.real_sizes import REAL_SIZE, save_real_size
from tests.support.server import serving
from tests.support.tokenisers import VOCAB, save_tokeniser

pytestmark = [pytest.mark.hub, pytest.mark.slow]

GUIDES = [ROOT / link for link in links(section(README, "Guides"))]
WITH_PYTHON = [DOCS / "usage.md", DOCS / "constrained-output.md", DOCS / "responses.md"]

# These install things or prepare for that, need a machine's own services, or are agents, which `make test-agents` runs.
NOT_RUN = {"python3", "sudo", "export", "printf", "docker", "kubectl", "claude"}

GGUF = "small.gguf"
STAND_INS = {
    r"-hf unsloth/[\w.:-]+": f"-m {GGUF}",
    r"unsloth/[\w.:-]+": GGUF,
    r"\b(Qwen|openai|ibm-granite)/[\w.-]+|\bMODEL\b": SMOLLM2,
    r"--max-model-len 65536": "--max-model-len 8192",  # This is all of SmolLM2's context.
}
SERVER_URL = re.compile(r"http://(127\.0\.0\.1|localhost):8000")

LAUNCH_SCRIPT = f'#!/bin/bash\nMODEL={SMOLLM2}\nvllm serve "$MODEL" --max-model-len 4096\n'
COMPOSE_FILE = f"services:\n  llm:\n    image: vllm/vllm-openai\n    command: --model {SMOLLM2}\n"


class Reader:
    """A reader runs examples in the current folder, and keeps the latest server that one of them has started."""

    def __init__(self, snug, servers):
        self._snug = snug
        self._servers = servers
        self._url = None
        self.examples_run = 0

    def follow(self, block):
        text = block.content
        for pattern, stand_in in STAND_INS.items():
            text = re.sub(pattern, stand_in, text)
        if block.info == "python":
            self._run_python(text)
        elif block.info == "console":
            self._run_console(text)
        elif block.info == "sh":
            for statement in statements_of(text):
                self._run_statement(statement)
        else:
            assert block.info in ("json", "toml"), "This test does not know what to do with such a block."

    def _run_python(self, text):
        exec(self._addressed(text), {})
        self.examples_run += 1

    def _run_console(self, text):
        typed, *shown = text.splitlines()
        _, output, errors = self._run_snug(words_of(typed.removeprefix("$ snug ")))
        printed = without_figures(output + errors)
        assert [line for line in shown if without_figures(line) not in printed] == [], output + errors
        self.examples_run += 1

    def _run_statement(self, statement):
        program, *arguments = words_of(statement)
        if program in NOT_RUN:
            return
        if program == "curl":
            self._run_curl(arguments)
        elif (program, arguments[0]) == ("snug", "serve"):
            self._serve(arguments[1:])
        else:
            assert program == "snug", "Run this program, or add it to NOT_RUN."
            status, output, errors = self._run_snug(arguments)
            assert (status, bool(output)) == (0, True), f"{statement}\n{output}{errors}"
        self.examples_run += 1

    def _run_snug(self, arguments):
        for name in set(arguments) & set(REAL_SIZE):
            save_real_size(name, Path(name))
        return self._snug(*arguments)

    def _run_curl(self, arguments):
        command = ["curl", "--fail", "--noproxy", "*", *map(self._addressed, arguments)]
        reply = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        assert reply["object"] in ("chat.completion", "list")

    def _serve(self, arguments):
        if arguments[0] == "--from-command":  # `serving` puts its own flag after the first word.
            arguments = ["=".join(arguments[:2]), *arguments[2:]]
        self._servers.close()
        self._url = self._servers.enter_context(serving(*arguments)).url

    def _addressed(self, text):
        """Point the text at the server. A page that starts none by `snug serve` supposes that one is running."""
        if not SERVER_URL.search(text):
            return text
        if self._url is None:
            self._serve([SMOLLM2])
        return SERVER_URL.sub(self._url, text)


def statements_of(script):
    tree = tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language())).parse(script.encode())
    assert not tree.root_node.has_error, script
    return [node.text.decode() for node in tree.root_node.named_children if node.type != "comment"]


def words_of(statement):
    """Return a command's words, without the variables that are set before it."""
    words = shlex.split(statement.replace("\\\n", ""))
    while re.match(r"\w+=", words[0]):
        del words[0]
    return words


def without_figures(text):
    return " ".join(re.sub(r"\d[\d,.]*", "N", text).split())


@pytest.fixture
def reader(command, tmp_path, monkeypatch):
    """The reader's folder has the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    Path("launch.sh").write_text(LAUNCH_SCRIPT)
    Path("compose.yaml").write_text(COMPOSE_FILE)
    small = save_random(changed("llama", vocab_size=VOCAB), tmp_path / "small")
    save_gguf(save_tokeniser(small), tmp_path / GGUF)
    with ExitStack() as servers:
        yield Reader(command, servers)


@pytest.mark.parametrize("page", [README, *GUIDES], ids=lambda page: page.name)
def test_a_guides_examples_run(reader, page):
    for block in find(parse(page), "fence"):
        reader.follow(block)
    assert reader.examples_run


@pytest.mark.parametrize("page", WITH_PYTHON, ids=lambda page: page.name)
def test_a_reference_pages_python_runs(reader, page):
    for block in find(parse(page), "fence"):
        if block.info == "python":
            reader.follow(block)
    assert reader.examples_run
