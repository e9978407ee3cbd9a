"""What a server allows, and whom."""

import dataclasses

MAX_CHOICES = 128
MAX_STOP_STRINGS = 64  # They are searched for between steps, so they slow every request.
MAX_STOP_LENGTH = 256
MAX_STOP_TOKENS = 1024
MAX_TOOLS = 128
MAX_MESSAGES = 4096
MAX_RESPONSE_ENTRIES = 2**20  # Tokens and top log-probabilities. Each takes up to 600 bytes.
CLIENT_TIMEOUT_SECONDS = 60  # To send a body, or to take any more of a response.


@dataclasses.dataclass(frozen=True)
class Settings:
    """Each of a request's prompts and `n` completions counts once in the batch and the queue.

    Attributes:
        hosts: the names that a Host header may have besides loopback's; None allows any.
        max_backlog: the tokens by which a stream's reader may fall behind.
    """

    max_batch: int = 16
    max_queue: int = 256
    max_body_bytes: int = 4 * 2**20
    max_backlog: int = 2**14
    api_key: str | None = dataclasses.field(default=None, repr=False)
    hosts: frozenset[str] | None = frozenset()
