import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import openai

SNUG = [sys.executable, "-m", "snugllm"]


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    client: openai.OpenAI


@contextmanager
def serving(model, *flags):
    """A real `snug serve` on a free loopback port."""
    command = [*SNUG, "serve", str(model), "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (ready := re.search(r"Serving .* at (http://\S+)/v1", log)):
                line = process.stderr.readline()
                assert line, f"The server ended before it was ready:\n{log}"
                log += line
            with openai.OpenAI(base_url=f"{ready[1]}/v1", api_key="none", max_retries=0, timeout=120) as client:
                yield Server(process, ready[1], client)
        finally:
            process.kill()
