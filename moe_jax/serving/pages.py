"""The cache's pages: who uses each, and which tokens the full ones hold."""

import collections
import itertools
from collections.abc import Iterator, Sequence

# A prefix, and one page of tokens that follow it. A prefix is named by a number that is never used
# again, and 0 is the empty one. So equal keys mean equal tokens from the start, with no digest.
_Key = tuple[int, tuple[int, ...]]


class PagePool:
    """Counts each page's users. A full page that has none is kept until its room is needed.

    What a page holds depends on its tokens, those before, and the `lookahead` tokens after it.
    """

    def __init__(self, num_pages: int, page_size: int, lookahead: int = 0):
        self.lookahead = lookahead
        self.num_pages = 0
        self._page_size = page_size
        self._users: list[int] = []
        self._blank: list[int] = []
        self._idle: collections.OrderedDict[int, None] = collections.OrderedDict()  # Oldest first.
        self._contents: dict[_Key, tuple[int, int]] = {}  # The page, and the prefix that it ends.
        self._keys: dict[int, _Key] = {}
        self._new_prefixes = itertools.count(1)
        self.grow(num_pages)

    def grow(self, num_pages: int) -> None:
        """Adds blank pages. The others keep their numbers and contents."""
        self._users += [0] * (num_pages - self.num_pages)
        self._blank[:0] = reversed(range(self.num_pages, num_pages))
        self.num_pages = num_pages

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    def span(self, index: int) -> slice:
        """Of the tokens that tell a sequence's page from others with the same prefix."""
        return slice(index * self._page_size, (index + 1) * self._page_size + self.lookahead)

    def find(self, tokens: list[int], limit: int) -> tuple[list[int], int]:
        """The pages that hold the longest prefix of at most `limit` tokens, and that prefix."""
        pages, prefix = [], 0
        for index in range(limit // self._page_size):
            found = self._contents.get((prefix, tuple(tokens[self.span(index)])))
            if found is None:
                break
            page, prefix = found
            pages.append(page)
        return pages, prefix

    def count_free(self, pages: Sequence[int]) -> int:
        return sum(page in self._idle for page in pages)

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._users[page] += 1
            self._idle.pop(page, None)

    def take(self) -> int:
        """A page to write to: a blank one, or else the one that has been idle longest."""
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._contents[self._keys.pop(page)]
        self._users[page] = 1
        return page

    def publish(self, page: int, prefix: int, tokens: Sequence[int]) -> int:
        """Offers a full, computed page to later requests. Returns the prefix that it ends."""
        key = (prefix, tuple(tokens))
        if key not in self._contents:
            self._contents[key] = (page, next(self._new_prefixes))
            self._keys[page] = key
        return self._contents[key][1]

    def give_back(self, pages: Sequence[int]) -> None:
        # A page is of no use without those before it, so the last must be the first to go.
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page] == 0 and page in self._keys:
                self._idle[page] = None
            elif self._users[page] == 0:
                self._blank.append(page)

    def hashes(self, tokens: Sequence[int]) -> Iterator[int]:
        """One for each page that could be shared. They serve to count pages, never to find them."""
        prefix = 0
        for index in range((len(tokens) - 1) // self._page_size):
            prefix = hash((prefix, *tokens[self.span(index)]))
            yield prefix
