"""What one client may ask of the server. `docs/server.md` states these."""

from snugllm.spec.sizes import KIB, MIB

LONGEST_HEAD = 64 * KIB
BODY_BASE, BODY_PER_TOKEN = 4 * MIB, 32
DEEPEST_JSON = 100
MOST_BRACKETS = 500_000  # in a body, that open an object or an array
MOST_TOKENISED = 2**18  # tokens that are counted for a client beyond the context's; each takes about 400 bytes of RAM
LONGEST_SALT = 1024
MOST_STOP_TOKENS = 1024
MOST_STOPS, LONGEST_STOP = 64, 1024
MOST_ANSWERS = 2048  # prompts times n
MOST_PROMPT_TOKENS = 2**23  # of all its answers together
MOST_PROMPT_SCORES = 2**21  # log-probabilities of those, with the likeliest beside each
LONGEST_BACKLOG = 2**15  # tokens that wait for a stream's reader, beyond what the sockets hold
STALL_SECONDS = 60  # for which a client may send nothing of its body, or take nothing of its reply
