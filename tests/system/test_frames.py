import pytest

from snugllm.spec.commands import HEARTBEAT
from snugllm.spec.messages import Abort, Job, Stop, ToEngine, frame
from snugllm.system.frames import FrameReader

MESSAGES = [Abort(1), Job(request_id=2, prompt=list(range(300)), max_tokens=1), Stop()]


@pytest.mark.parametrize("size", [1, 3, 7, 10_000])
def test_messages_come_whole_however_their_bytes_are_cut(size):
    data = b"".join(HEARTBEAT + frame(message) + HEARTBEAT for message in MESSAGES)
    reader = FrameReader(ToEngine)
    taken = []
    for start in range(0, len(data), size):
        reader.feed(data[start : start + size])
        taken += iter(reader.take, None)
    assert taken == MESSAGES


def test_a_heartbeat_ends_a_silence():
    reader = FrameReader(ToEngine, patience=1)
    reader.count_second()
    assert not reader.has_waited_too_long
    reader.count_second()
    assert reader.has_waited_too_long
    reader.feed(HEARTBEAT)
    assert not reader.has_waited_too_long
