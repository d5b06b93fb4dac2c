"""The real Codex, Claude Code and opencode work against `snug serve`, set up as docs/agents.md says.

`make test-agents` installs them, and runs this in a network namespace that has only loopback.
"""

import base64
import json
import os
import socket
import subprocess

import pytest

from tests.support.actor import call, save_actor
from tests.support.server import HTTP, serving

PROGRAMS = os.environ.get("SNUG_AGENTS")
pytestmark = pytest.mark.skipif(not PROGRAMS, reason="`make test-agents` runs these")

CONTEXT = 32768
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
PDF = base64.b64encode(b"%PDF-1.4\n%%EOF\n").decode()
COMMAND = "expr 7006 + 652"
FILL = "head -n 120 long.txt"
WORKED = "'colour = teal' in history and '7658' in history"
SAW_NOTE = "'A picture was here' in history"
ANSWER = "The task is finished."
REFUSAL = "Snug reads only text"
SUMMARY = "The long file was read."


def steps(task, *calls, proof):
    """The model makes the calls in turn. It gives the answer only if `proof` of their results is in its prompt."""
    asked = f"'[[{task}]]' in history and tools"
    lines = [(f"{asked} and results == {count}", line) for count, line in enumerate(calls)]
    return [*lines, (f"{asked} and {proof}", ANSWER)]


def part_in(project):
    notes, picture, long = (str(project / name) for name in ("notes.txt", "dot.png", "long.txt"))
    patch = "*** Begin Patch\n*** Update File: notes.txt\n@@\n-colour = teal\n+colour = plum\n*** End Patch"
    return [
        (f"'{SUMMARY}' in history and tools", ANSWER),
        ("'past the context]]' in history and (not tools or 'summary' in messages[-1].content)", SUMMARY),
        *steps(
            "codex works",
            call("exec_command", cmd="cat notes.txt"),
            call("exec_command", cmd=COMMAND),
            call("exec_command", cmd=f"apply_patch <<'END'\n{patch}\nEND"),
            proof=WORKED,
        ),
        *steps(
            "claude works",
            call("Read", file_path=notes),
            call("Bash", command=COMMAND),
            call("Edit", file_path=notes, old_string="teal", new_string="plum"),
            proof=WORKED,
        ),
        *steps(
            "opencode works",
            call("read", filePath=notes),
            call("bash", command=COMMAND, description="Add"),
            call("edit", filePath=notes, oldString="teal", newString="plum"),
            proof=WORKED,
        ),
        *steps("codex looks", call("view_image", path=picture), proof=SAW_NOTE),
        *steps("claude looks", call("Read", file_path=picture), proof=SAW_NOTE),
        *steps("opencode looks", call("read", filePath=picture), proof=SAW_NOTE),
        *steps("opencode past the context", call("read", filePath=long), proof="false"),
        *steps("claude past the context", *[call("Bash", command=FILL)] * 5, proof="false"),
        *steps("codex past the context", *[call("exec_command", cmd=FILL)] * 5, proof="false"),
        ("'[[goes on]]' in history", ANSWER),
        ("true", "I have no line for this."),
    ]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "dot.png").write_bytes(base64.b64decode(PNG))
    (folder / "long.txt").write_text(("97 " * 30 + "\n") * 500)
    return folder


@pytest.fixture(scope="module")
def server(project, tmp_path_factory):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "The agents must have no network but loopback."
    model = save_actor(tmp_path_factory.mktemp("model"), part_in(project), CONTEXT)
    flags = ["--served-model-name", "local", "--tool-call-parser", "hermes", "--max-num-seqs", "4"]
    with serving(model, *flags, "--device", "cpu") as running:
        yield running
    print(running.log.result())


class Agents:
    """Each method has one agent answer a prompt, with a new home, and with its telemetry and updates off."""

    def __init__(self, url, project, home):
        self._url = url
        self._project = project
        self._home = home
        self.complaints = ""  # of the latest run

    def codex(self, prompt, *flags):
        (self._home / "config.toml").write_text(f"""
            model = "local"
            model_provider = "snug"
            model_context_window = {CONTEXT}
            web_search = "disabled"
            check_for_update_on_startup = false
            analytics.enabled = false
            feedback.enabled = false

            [model_providers.snug]
            name = "Snug"
            base_url = "{self._url}/v1"
        """)
        command = ["codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", *flags, "--", prompt]
        return self._run(command, CODEX_HOME=str(self._home))

    def claude(self, prompt, *flags):
        """The prompt is a text, or a list of blocks, as when the user has pasted a picture."""
        if isinstance(prompt, list):
            flags = [*flags, "--input-format", "stream-json", "--output-format", "stream-json", "--verbose"]
            prompt = json.dumps({"type": "user", "message": {"role": "user", "content": prompt}}) + "\n"
        return self._run(
            ["claude", "--print", *flags, "--allowedTools", "Read,Bash,Edit"],
            given=prompt,
            ANTHROPIC_BASE_URL=self._url,
            ANTHROPIC_AUTH_TOKEN="none",
            CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
            DISABLE_TELEMETRY="1",
            DISABLE_AUTOUPDATER="1",
        )

    def opencode(self, prompt, *flags, pictures=False):
        model = {"limit": {"context": CONTEXT, "output": 4096}}
        if pictures:  # opencode sends a picture only to a model that is said to take one.
            model["modalities"] = {"input": ["text", "image"], "output": ["text"]}
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{self._url}/v1"},
            "models": {"local": model},
        }
        config = {"model": "snug/local", "provider": {"snug": provider}, "autoupdate": False, "share": "disabled"}
        return self._run(
            ["opencode", "run", prompt, "--title", "A test", *flags],
            OPENCODE_CONFIG_CONTENT=json.dumps(config),
            OPENCODE_DISABLE_AUTOUPDATE="1",
            npm_config_offline="true",  # or it may wait a minute for the registry
            OPENCODE_DISABLE_MODELS_FETCH="1",
            OPENCODE_DISABLE_LSP_DOWNLOAD="1",
            OPENCODE_DISABLE_DEFAULT_PLUGINS="1",
        )

    def _run(self, command, given="", **variables):
        environment = {"PATH": f"{PROGRAMS}:{os.environ['PATH']}", "HOME": str(self._home), "DO_NOT_TRACK": "1"}
        done = subprocess.run(
            command,
            cwd=self._project,
            env=environment | variables,
            input=given,
            capture_output=True,
            text=True,
            timeout=300,
        )
        print(done.stdout, done.stderr)
        self.complaints = done.stderr
        return done.stdout


@pytest.fixture
def agents(server, project, tmp_path):
    (project / "notes.txt").write_text("colour = teal\n")
    return Agents(server.url, project, home=tmp_path)


@pytest.mark.parametrize("name", ["claude", "opencode", "codex"])
def test_an_agent_reads_a_file_runs_a_command_edits_the_file_and_answers(agents, project, name):
    assert ANSWER in getattr(agents, name)(f"[[{name} works]]")
    assert (project / "notes.txt").read_text() == "colour = plum\n"


@pytest.mark.parametrize("name", ["claude", "codex"])
def test_an_agent_goes_on_after_a_tool_gives_a_picture(agents, name):
    assert ANSWER in getattr(agents, name)(f"[[{name} looks]]")


def test_opencode_goes_on_after_a_tool_gives_a_picture(agents):
    assert ANSWER in agents.opencode("[[opencode looks]]", pictures=True)


def test_codex_goes_on_after_the_users_picture_is_refused(agents):
    agents.codex("What is this?", "--image", "dot.png")
    assert REFUSAL in agents.complaints
    assert ANSWER in agents.codex("[[goes on]]", "resume", "--last")


@pytest.mark.parametrize(
    ("kind", "media_type", "data"),
    [("image", "image/png", PNG), ("document", "application/pdf", PDF)],
    ids=["png", "pdf"],
)
def test_claude_code_goes_on_after_the_users_attachment_is_refused(agents, kind, media_type, data):
    attachment = {"type": kind, "source": {"type": "base64", "media_type": media_type, "data": data}}
    assert "could not be processed" in agents.claude([attachment, {"type": "text", "text": "What is this?"}])
    assert ANSWER in agents.claude("[[goes on]]", "--continue")


def test_opencode_goes_on_after_the_users_picture_is_refused(agents):
    agents.opencode("What is this?", "--file", "dot.png", pictures=True)
    assert REFUSAL in agents.complaints
    assert ANSWER in agents.opencode("[[goes on]]", "--continue", pictures=True)


@pytest.mark.parametrize("name", ["claude", "codex"])
def test_an_agent_compacts_when_its_history_fills_the_context_and_goes_on(agents, name):
    assert ANSWER in getattr(agents, name)(f"[[{name} past the context]]")


def test_claude_codes_second_conversation_comes_mostly_from_the_cache(agents, server):
    HTTP.post(f"{server.url}/reset_prefix_cache")
    agents.claude("Say something.")
    usage = json.loads(agents.claude("Now for another matter.", "--output-format", "json"))["usage"]
    assert usage["cache_read_input_tokens"] >= 0.8 * (usage["cache_read_input_tokens"] + usage["input_tokens"])


def test_opencode_compacts_once_past_the_context_and_goes_on(agents):
    said = agents.opencode("[[opencode past the context]]")
    assert (said.count(SUMMARY), said.count(ANSWER)) == (1, 1)
