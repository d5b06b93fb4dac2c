"""These check replies of the Responses API against the types of OpenAI's SDK, and against the order of its events."""

import json
import re

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

_EVENT = TypeAdapter(ResponseStreamEvent)
_ORDER = re.compile(
    r"created in_progress (output_item.added ("
    r"content_part.added (?P<part>output_text|reasoning_text).delta ((?P=part).delta )*(?P=part).done "
    r"content_part.done "
    r"|(?P<call>function_call_arguments|custom_tool_call_input).delta ((?P=call).delta )*(?P=call).done "
    r"|function_call_arguments.done "
    r")output_item.done )*(completed|incomplete) "
)


def events_of(stream):
    """Return the events in a stream's text, each of which must be named by its type and numbered in turn."""
    blocks = [block.split("\n") for block in stream.strip().split("\n\n") if not block.startswith(":")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {event['type']}" for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def added_up(stream):
    """Return the response that ends a stream, after checking that the events before it add up to its output."""
    events = events_of(stream)
    assert _ORDER.fullmatch("".join(event["type"].removeprefix("response.") + " " for event in events))
    for event in events:
        _EVENT.validate_python(event)
    response = events[-1]["response"]
    for index, item in enumerate(response["output"]):
        added, *inner, done = (event for event in events if event.get("output_index") == index)
        assert (added["item"]["id"], added["item"]["status"], text_in(added["item"])) == (item["id"], "in_progress", "")
        assert {event["item_id"] for event in inner} == {item["id"]}
        assert "".join(event.get("delta", "") for event in inner) == text_in(item)
        assert done["item"] == item
    return response


def text_in(item):
    return "".join(part["text"] for part in item.get("content", ())) + item.get("arguments", "") + item.get("input", "")


def respond(http, request):
    """Return the whole reply, after checking that it validates and that the stream adds up to the same."""
    whole = http.post("/v1/responses", json=request)
    assert whole.status_code == 200, whole.text
    Response.model_validate(whole.json())
    streamed = added_up(http.post("/v1/responses", json=request | {"stream": True}).text)
    assert _lasting(streamed) == _lasting(whole.json())
    return whole.json()


def _lasting(response):
    varying = ("id", "call_id", "created_at", "completed_at", "output")
    return [{key: each[key] for key in each if key not in varying} for each in (response, *response["output"])]
