"""Some published templates search a whole list for each item of another, so a long conversation takes minutes.

These edits to their source give the same prompt, in a time that grows only as fast as the conversation.
"""

from typing import TypeAlias

Shortcut: TypeAlias = dict[str, str]
"""A shortcut gives a new text for each of some old ones. It applies to a template that has each of them once."""


def _ending_loop_at(statement: str) -> Shortcut:
    return {statement: statement + "{%- break -%}"}


def _calls_by_id(*, loop: str) -> Shortcut:
    """Look up the last call that has a result's id, rather than going through all of its message's calls."""
    before_results = "{%- set ns_tool_scan = namespace(stopped=false) -%}"
    by_id = "{%- set calls_by_id = dict(message['tool_calls'] | groupby('id', case_sensitive=true)) -%}"
    return {
        before_results: before_results + by_id,
        loop: "{%- for tc in calls_by_id.get(follow.get('tool_call_id') | string, [])[-1:] -%}",
    }


def _required_by_key(*, schema: str, loop: str) -> Shortcut:
    """Look a property up among the required ones, rather than going through their list."""
    return {
        loop: f"{{%- set required_keys = dict.fromkeys(({schema}.required or []) | select('string')) %}}{loop}",
        f"not in ({schema}.required or [])": "not in required_keys",
    }


# For each message, Gemma 4's templates look for its results and its neighbours, and go on after finding them.
_GEMMA = (
    _ending_loop_at("{%- set ns_tool_scan.stopped = true -%}"),
    _ending_loop_at("{%- set next_nt.found = true -%}"),
    _ending_loop_at("{%- set prev_nt.found = true -%}"),
    _calls_by_id(loop="{%- for tc in message['tool_calls'] -%}"),
    _calls_by_id(loop="{%- for tc in message.get('tool_calls') -%}"),
)

_GPT_OSS = (
    {  # For each call, it looks for a later answer. There is one exactly if the last answer is later.
        "{%- set last_tool_call = namespace(name=none) %}": (
            "{%- set last_answer = namespace(place=-1) %}"
            "{%- for message in loop_messages %}"
            "{%- if message.role == 'assistant' and 'tool_calls' not in message %}"
            "{%- set last_answer.place = loop.index0 %}"
            "{%- endif %}"
            "{%- endfor %}"
            "{%- set last_tool_call = namespace(name=none) %}"
        ),
        "for future_message in loop_messages[loop.index:] %}": (
            "for future_message in ([loop_messages[last_answer.place]] if last_answer.place >= loop.index else []) %}"
        ),
    },
    _required_by_key(
        schema="tool.parameters", loop="{%- for param_name, param_spec in tool.parameters.properties.items() %}"
    ),
    _required_by_key(schema="param_spec", loop="{%- for prop_name, prop_spec in param_spec.properties.items() -%}"),
)

# Results come in the order of their calls, so GLM-5.3's templates need not sort them.
_GLM = (
    {"not ns_a.tool_calls -%}\n        {%- set ns_chk.can_sort = false": "true -%}{%- set ns_chk.can_sort = false"},
    {"tcs=[]) -%}\n    {%- for k in range(block_start, ns_blk.end + 1) -%}": "tcs=[]) -%}{%- for k in [] -%}"},
    {  # GLM-5.1's lists in one string the questions whose answers have reasoning, and searches it for each.
        "ns.thinking_indices ~ ',' ~ ns.last_user_index ~ ',' -%}": "'' -%}",
        "{% set ns.has_thinking = (',' ~ loop.index0 ~ ',') in ns.thinking_indices -%}": (
            "{% set ns.has_thinking = false %}"
            "{%- for later in range(loop.index, messages | length) %}"
            "{%- if messages[later].role == 'user' %}{% break %}{% endif %}"
            "{%- if messages[later].role == 'assistant' and messages[later].reasoning_content is string %}"
            "{%- set ns.has_thinking = true %}"
            "{%- endif %}"
            "{%- endfor -%}"
        ),
    },
)


def with_shortcuts(source: str) -> str:
    for shortcut in (*_GEMMA, *_GPT_OSS, *_GLM):
        if all(source.count(old) == 1 for old in shortcut):
            for old, new in shortcut.items():
                source = source.replace(old, new)
    return source
