"""These are some tools, and one call to them as each family writes it."""


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": parameters}}


FIND_TRAIN = tool("find_train", ["to"], to={"type": "string"}, seats={"type": "integer"})
LIST_STATIONS = tool("list_stations")
TOOLS = [FIND_TRAIN, LIST_STATIONS]
OSLO = {"to": "Oslo", "seats": 2}

_JSON = '{"to": "Oslo", "seats": 2}'
# Written out, so that they do not depend on the table of syntaxes.
CALLS = {
    "glm45": "<tool_call>find_train\n<arg_key>to</arg_key>\n<arg_value>Oslo</arg_value>\n"
    "<arg_key>seats</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
    "glm47": "<tool_call>find_train<arg_key>to</arg_key><arg_value>Oslo</arg_value>"
    "<arg_key>seats</arg_key><arg_value>2</arg_value></tool_call>",
    "deepseekv3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>find_train\n"
    f"```json\n{_JSON}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseekv31": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>find_train<｜tool▁sep｜>{_JSON}"
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.find_train:0"
    f"<|tool_call_argument_begin|>{_JSON}<|tool_call_end|><|tool_calls_section_end|>",
    "qwen3_coder": "<tool_call>\n<function=find_train>\n<parameter=to>\nOslo\n</parameter>\n"
    "<parameter=seats>\n2\n</parameter>\n</function>\n</tool_call>",
    "granite": f'<tool_call>[{{"name": "find_train", "arguments": {_JSON}}}]',
    "hermes": f'<tool_call>\n{{"name": "find_train", "arguments": {_JSON}}}\n</tool_call>',
    "minimax_m2": '<minimax:tool_call>\n<invoke name="find_train">\n<parameter name="to">Oslo</parameter>\n'
    '<parameter name="seats">2</parameter>\n</invoke>\n</minimax:tool_call>',
    "gemma4": '<|tool_call>call:find_train{to:<|"|>Oslo<|"|>,seats:2}<tool_call|>',
}


def with_arguments(name, text):
    """Return the family's call with this text in place of its arguments, which are one object."""
    start = CALLS[name].rindex("{")
    return CALLS[name][:start] + text + CALLS[name][CALLS[name].index("}", start) + 1 :]


def for_anthropic(tools):
    functions = (each["function"] for each in tools)
    return [{"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in functions]


def for_responses(tools):
    return [{"type": "function", **each["function"]} for each in tools]
