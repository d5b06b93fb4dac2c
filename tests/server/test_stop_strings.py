"""A stop string spares the reasoning, on both APIs. The engine is scripted."""

ASK = {"model": "m", "messages": [{"role": "user", "content": "Problem: twice seven."}], "max_tokens": 2000}
THOUGHT = "Problem: twice seven. Easy."
SAID = f"<think>{THOUGHT}</think>14\nProblem: next"


def test_a_stop_string_ends_only_the_answer_of_a_chat(scripted):
    scripted.say(SAID)
    (choice,) = scripted.openai.chat.completions.create(**ASK, stop="Problem:").choices
    assert (choice.message.reasoning, choice.message.content, choice.finish_reason) == (THOUGHT, "14\n", "stop")


def test_a_stop_sequence_ends_only_the_answer_of_a_message(scripted):
    scripted.say(SAID)
    with scripted.anthropic.messages.stream(**ASK, stop_sequences=["Problem:"]) as events:
        message = events.get_final_message()
    thinking, text = message.content
    assert (thinking.thinking, text.text) == (THOUGHT, "14\n")
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "Problem:")


def test_a_completion_has_no_reasoning_to_spare(scripted):
    scripted.say(SAID)
    (choice,) = scripted.openai.completions.create(model="m", prompt="Hi", max_tokens=100, stop="seven").choices
    assert choice.text.endswith("Problem: twice ")
