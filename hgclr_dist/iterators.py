"""Iterator helpers."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor


def batch_by_size[Item](
    items: Iterable[Item], max_count: int, get_size: Callable[[Item], int], max_size: int
) -> Iterator[list[Item]]:
    """Yield lists of `max_count` items, or of fewer once their total size reaches `max_size`."""
    batch: list[Item] = []
    total_size = 0
    for item in items:
        batch.append(item)
        total_size += get_size(item)
        if len(batch) == max_count or total_size >= max_size:
            yield batch
            batch = []
            total_size = 0
    if batch:
        yield batch


def limit_in_flight[Item](futures: Iterable[Item], lookahead: int) -> Iterator[Item]:
    """Yield lazily started futures in order, each once `lookahead` later ones have started."""
    pending: deque[Item] = deque()
    for future in futures:
        pending.append(future)
        if len(pending) > lookahead:
            yield pending.popleft()
    yield from pending


def prefetch_in_thread[Item](items: Iterable[Item], lookahead: int = 1) -> Iterator[Item]:
    """Produce up to `lookahead` items in a background thread. An error is raised at the position of its item."""
    iterator = iter(items)
    executor = ThreadPoolExecutor(1)
    try:
        pending = deque(executor.submit(list, itertools.islice(iterator, 1)) for _ in range(lookahead))
        while next_items := pending.popleft().result():
            pending.append(executor.submit(list, itertools.islice(iterator, 1)))
            yield next_items[0]
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
