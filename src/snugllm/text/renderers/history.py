"""These checks and repairs of a conversation are common to the renderers."""

from snugllm.spec.errors import BadInputError
from snugllm.text.conversation import Chat
from snugllm.text.items import ModelTurn, PromptItem, ResultItem
from snugllm.text.tools import quoted_result


def require_known_role(item: PromptItem) -> None:
    if item.role not in ("system", "developer", "user"):
        raise BadInputError(f"This model knows no role {item.role!r:.80}. Use system, user, assistant or tool.")


def role_of(item: PromptItem) -> str:
    """Return `system` or `user`. A developer's message is a system message."""
    require_known_role(item)
    return "user" if item.role == "user" else "system"


def as_users(result: ResultItem) -> PromptItem:
    """Return a user's message for a result whose call has been cut from the history."""
    return PromptItem("user", [quoted_result(result.text)])


def require_continuable(chat: Chat) -> None:
    last = chat.items[-1]
    if chat.continue_final_message and (not isinstance(last, ModelTurn) or last.calls):
        raise BadInputError("This model can continue only a message of the assistant's that has no calls.")
