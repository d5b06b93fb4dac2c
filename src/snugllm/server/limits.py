"""These are the limits on what one client may ask of the server. `docs/server.md` states them."""

from snugllm.spec.sizes import GIB, KIB, MIB

LONGEST_HEAD = 64 * KIB
MOST_HEADERS = 1000
MOST_SPARE_CONNECTIONS = 4096  # beyond one for each request that the server may hold
BODY_BASE = 4 * MIB
BODY_PER_TOKEN = 32
SMALL_BODY = 64 * KIB  # A request of this size never waits behind larger ones, nor is it refused because of them.
ALL_BODIES = GIB  # of the open requests together
# Many clients send all of a body before they look for the reply, and would miss it if the connection closed.
LONGEST_UNREAD_BODY = 64 * MIB
DEEPEST_JSON = 100
MOST_BRACKETS = 500_000  # in a body, that open an object or an array
MOST_TOKENISED = 2**18  # tokens that are counted for a client beyond the context's; each takes about 400 bytes of RAM
MOST_MESSAGES = 50_000
LONGEST_SALT = 1024
MOST_STOP_TOKENS = 1024
MOST_STOPS = 64
LONGEST_STOP = 1024
MOST_ANSWERS = 2048  # prompts times n
MOST_PROMPT_TOKENS = 2**23  # of all its answers together
MOST_PROMPT_SCORES = 2**21  # log-probabilities of those, with the likeliest beside each
MOST_ANSWER_SCORES = 2**22  # likewise of its answers, counted as they come
LONGEST_BACKLOG = 2**15  # tokens that wait for a stream's reader, beyond what the sockets hold
SILENT_SECONDS = 5  # between the keep-alives of a stream that has nothing to say
STALL_SECONDS = 60  # for which a client may take over its headers, send no body, or take no reply
