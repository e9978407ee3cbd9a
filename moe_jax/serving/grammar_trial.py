"""A script that compiles one grammar within limits, so that llguidance can kill only its process.

grammar.py runs it for each new constraint, so it imports next to nothing. It prints "survived" once
llguidance has answered, whether with a matcher or an error.
"""

import _thread
import marshal
import resource
import sys

SURVIVED = b"survived"
ROW_ITEMS = 2500  # A row of the parser takes four for each optional property of an object.
_STACK_BYTES = 2**20  # The real compile has its caller's stack, of 2 MiB or more.
_MEMORY_BYTES = 2**30


class _Vocabulary:
    """As llguidance's TokenizerWrapper. The last token is the end."""

    is_tokenizer_wrapper, bos_token_id, special_token_ids = True, None, ()

    def __init__(self, tokens: list[bytes]):
        self.tokens, self.eos_token_id = tokens, len(tokens) - 1

    def __call__(self, text: str) -> list[int]:
        return []


def _lower(limit: int, soft: int, hard: int) -> None:
    if (ceiling := resource.getrlimit(limit)[1]) != resource.RLIM_INFINITY:
        soft, hard = min(soft, ceiling), min(hard, ceiling)
    resource.setrlimit(limit, (soft, hard))


def _try(folder: str, seconds: int, pieces: dict[int, bytes], grammar: str) -> None:
    _lower(resource.RLIMIT_CORE, 0, 0)
    _lower(resource.RLIMIT_CPU, seconds, seconds + 1)
    if sys.platform == "linux":  # Others do not enforce it.
        _lower(resource.RLIMIT_DATA, _MEMORY_BYTES, _MEMORY_BYTES)
    sys.path.insert(0, folder)
    native = __import__("_lib")  # The package around it takes eight times as long to import.
    tokens = [b""] * (max(pieces) + 1)
    for token, piece in pieces.items():
        tokens[token] = piece
    vocabulary = native.LLTokenizer(_Vocabulary(tokens), slices=[])
    limits = native.LLParserLimits(max_items_in_row=ROW_ITEMS, verbose_errors=False)
    done = _thread.allocate_lock()

    def compile_and_drop() -> None:
        try:
            matcher = native.LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
            matcher.deep_copy().compute_bitmask()
            del matcher  # Freeing it recurs too.
            sys.stdout.buffer.write(SURVIVED)
        finally:
            done.release()

    done.acquire()
    _thread.stack_size(_STACK_BYTES)
    _thread.start_new_thread(compile_and_drop, ())
    done.acquire()


if __name__ == "__main__":
    _try(*marshal.loads(sys.stdin.buffer.read()))
