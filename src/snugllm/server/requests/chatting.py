"""A request that holds a conversation translates it to a chat, whichever API it belongs to."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace

from snugllm.server.requests.generating import GeneratingBody
from snugllm.text.conversation import Chat
from snugllm.text.frontend import Frontend, Prompt


class ChattingBody(GeneratingBody):
    """This is a generating request whose one prompt is a chat."""

    @abstractmethod
    def chat(self) -> Chat: ...

    def encode_prompts(self, frontend: Frontend) -> Iterator[Prompt]:
        chat = replace(self.chat(), output=self._output())
        yield frontend.encode_chat(chat, most=self.most_tokens(frontend))
