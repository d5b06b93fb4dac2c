"""The manual's tables of flags, fields, names and messages agree with the code."""

import ast
import re
from dataclasses import fields
from typing import Literal, get_args, get_origin

import pytest
import typer

from snugllm import SamplingParams
from snugllm.cli.app import app
from snugllm.compat.table import ARGPARSE_TABLE, LLAMA_CPP_TABLE, find_rule
from snugllm.model.families import readers
from snugllm.spec.options import Options, flag
from snugllm.spec.server_options import FLAGS
from snugllm.text.dialects.syntaxes import reasoning_syntax, tool_syntax
from tests.support.manual import DOCS, ROOT, code_in, find, parse, rows, section, text_of

USAGE = DOCS / "usage.md"
MIGRATING = DOCS / "migrating.md"
COMMANDS = typer.main.get_command(app).commands
ENGINE_OPTIONS = fields(Options)
SERVER_OPTIONS = [option for option in FLAGS if option not in ENGINE_OPTIONS]


def first_column(parts):
    return code_in(row[0] for row in rows(parts))


def flags_in(spans):
    return {name for span in spans for name in re.findall(r"(?<![\w-])--?[a-z][\w*-]*", span)}


def flags_of(command):
    return {name for each in command.params for name in (*each.opts, *each.secondary_opts) if name.startswith("-")}


def documented_flag(option):
    """A switch that is on by default is listed as the flag that turns it off."""
    return flag(f"no_{option.name}" if option.default is True else option.name)


def row_of(option):
    every_row = rows([*section(USAGE, "Options"), *section(USAGE, "The server's options")])
    (row,) = [row for row in every_row if documented_flag(option) in flags_in(code_in(row[:1]))]
    return row


@pytest.mark.parametrize(("title", "options"), [("Options", ENGINE_OPTIONS), ("The server's options", SERVER_OPTIONS)])
def test_the_tables_of_options_have_every_option_and_no_other(title, options):
    listed = flags_in(first_column(section(USAGE, title)))
    assert listed - {"--tp", "-tp"} == {documented_flag(option) for option in options}
    assert listed <= flags_of(COMMANDS["serve"])


@pytest.mark.parametrize("option", [each for each in FLAGS if get_origin(each.type) is Literal], ids=lambda o: o.name)
def test_an_option_is_listed_with_its_choices(option):
    assert f"{flag(option.name)} {'|'.join(get_args(option.type))}" in code_in(row_of(option))


def test_the_defaults_that_the_tables_of_options_state_are_the_codes():
    stated = {option: re.search(r"Default ([\d.,]*\d)", text_of(row_of(option)[1])) for option in FLAGS}
    numbers = {option: float(match[1].replace(",", "")) for option, match in stated.items() if match}
    assert numbers
    assert numbers == {option: option.default for option in numbers}


def test_the_table_of_commands_has_every_command_with_flags_that_it_takes():
    listed = {span.split()[1]: flags_in([span]) for span in first_column(section(USAGE, "Commands"))}
    assert set(listed) == set(COMMANDS)
    assert {name for name, flags in listed.items() if not flags <= flags_of(COMMANDS[name])} == set()


def test_the_table_of_snug_bench_has_its_own_flags():
    listed = flags_in(first_column(section(USAGE, "Measuring speed")))
    assert listed == flags_of(COMMANDS["bench"]) - flags_of(COMMANDS["serve"])


def test_the_table_of_sampling_has_every_field():
    only_in_python = {"detokenize", "logprobs", "prompt_logprobs"}
    listed = set(first_column(section(USAGE, "Sampling")))
    assert listed == {field.name for field in fields(SamplingParams)} - only_in_python


@pytest.mark.parametrize(
    "name", ["choosing", "offloading", "planning", "prefix-cache", "server", "speculation", "troubleshooting"]
)
def test_a_page_that_speaks_of_no_other_program_names_only_snugs_flags(name):
    own = {"--version"}.union(*map(flags_of, COMMANDS.values()))
    named = flags_in(code_in(parse(DOCS / f"{name}.md")))
    assert named
    assert named - own == set()


@pytest.mark.parametrize(
    ("title", "tables", "verdict"),
    [
        ("From vLLM, SGLang and KTransformers", [ARGPARSE_TABLE], "maps_to"),
        ("From llama.cpp", [LLAMA_CPP_TABLE], "maps_to"),
        ("No effect", [ARGPARSE_TABLE, LLAMA_CPP_TABLE], "no_effect"),
        ("Refused", [ARGPARSE_TABLE, LLAMA_CPP_TABLE], "refused"),
    ],
)
def test_other_engines_flags_are_listed_under_their_rules_verdict(title, tables, verdict):
    """What becomes of the flags in `by_value` depends on their values, and no rule says it."""
    by_value = {"--attention-backend", "--chat-template", "--config", "--kv-cache-dtype", "--load-format"}
    by_value |= {"--quantization", "--ngram-prompt-lookup-*", "--reasoning-budget"}

    def has_verdict(name):
        rules = [find_rule(name, table) for table in tables]
        return any(getattr(rule, verdict) for rule in rules if rule)

    listed = flags_in(first_column(section(MIGRATING, title))) - by_value
    assert listed
    assert {name for name in listed if not has_verdict(name)} == set()


def test_the_table_of_families_has_every_model_type():
    listed = set(first_column(section(DOCS / "models.md", "Families")))
    assert listed == {name.removesuffix("_text") for name in readers()}


def test_the_tables_of_parsers_have_names_that_snug_takes():
    calls, reasoning = find(section(DOCS / "tools.md", "Parsers"), "table")
    assert all(tool_syntax(name) for name in first_column([calls]))
    assert {name for name in first_column([reasoning]) if not reasoning_syntax(name)} == {"none", "granite"}


def test_the_messages_that_troubleshooting_quotes_are_in_the_source():
    """A quotation is a piece of code in a table's first column that has a space."""
    trees = [ast.parse(file.read_bytes()) for file in (ROOT / "src").rglob("*.py")]
    strings = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    quoted = [span for span in first_column(parse(DOCS / "troubleshooting.md")) if " " in span]
    assert quoted
    assert [span for span in quoted if span not in strings and not span.startswith("snug ")] == []
