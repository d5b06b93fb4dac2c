"""A real `snug serve` on loopback, for a published model's shape with random weights."""

import argparse
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from shapes import MODELS, save_config

SNUG = [sys.executable, "-m", "snugllm"]


def shape_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--layers", type=int)
    return parser


@contextmanager
def dummy_model(args: argparse.Namespace) -> Iterator[list[str]]:
    """Snug's arguments for it."""
    with tempfile.TemporaryDirectory() as folder:
        save_config(args.model, folder, args.layers)
        yield [folder, "--load-format", "dummy", "--skip-tokenizer-init", "--served-model-name", args.model]


@contextmanager
def started(arguments: list[str], environment: Mapping[str, str] | None = None) -> Iterator[subprocess.Popen[str]]:
    command = [*SNUG, "serve", *arguments, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            yield server
        finally:
            server.terminate()


def await_address(server: subprocess.Popen[str]) -> str:
    """The server's log is passed on, before and after."""
    for line in server.stderr:
        sys.stderr.write(line)
        if ready := re.search(r"Serving .* at (http://\S+)", line):
            threading.Thread(target=sys.stderr.writelines, args=(server.stderr,), daemon=True).start()
            return ready[1]
    raise SystemExit("The server ended before it was ready.")
