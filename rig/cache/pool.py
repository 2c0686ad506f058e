"""The blocks of a cache: which are held, which can be hit, and which is evicted next."""

from collections import OrderedDict
from collections.abc import Iterable

UNLIMITED = 2**62


class Block:
    """A full block that can be hit. `index` is that of its group of layers."""

    __slots__ = ("index", "key", "users")

    def __init__(self, index: "Index", key: int) -> None:
        self.index, self.key, self.users = index, key, 1


class Index(dict[int, Block]):
    """A group's blocks by key. Two blocks can have one key, and the older is the one that hits."""

    def __init__(self) -> None:
        self._younger: dict[int, list[Block]] = {}

    def add(self, key: int) -> Block:
        block = Block(self, key)
        if self.setdefault(key, block) is not block:
            self._younger.setdefault(key, []).append(block)
        return block

    def remove(self, block: Block) -> None:
        if (younger := self._younger.get(block.key)) is None:
            del self[block.key]
            return
        if self[block.key] is block:
            self[block.key] = younger.pop(0)
        else:
            younger.remove(block)
        if not younger:
            del self._younger[block.key]


class Pool:
    """Blocks with no key are all alike, so they are only counted. They are used first."""

    def __init__(self, blocks: int | None) -> None:
        self.size = blocks or UNLIMITED
        self._blank = self.size - 1  # vLLM reserves one
        self._unused: OrderedDict[Block, None] = OrderedDict()  # the next to be evicted first

    @property
    def free(self) -> int:
        return self._blank + len(self._unused)

    def take(self, count: int) -> None:
        for _ in range(count - self._blank):
            block, _ = self._unused.popitem(last=False)
            block.index.remove(block)
        self._blank = max(0, self._blank - count)

    def hold(self, blocks: Iterable[Block]) -> None:
        unused = self._unused
        for block in blocks:
            if not block.users:
                del unused[block]
            block.users += 1

    def release(self, blocks: Iterable[Block | bool]) -> None:
        """In the order of their eviction. True stands for a block with no key, False for none."""
        unused = self._unused
        for block in blocks:
            if isinstance(block, bool):
                self._blank += block
            elif block.users == 1:
                block.users, unused[block] = 0, None
            else:
                block.users -= 1

    def evict_next(self, block: Block) -> None:
        if not block.users:
            self._unused.move_to_end(block, last=False)
