"""Works through all images of a split in threads, with a progress bar."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

from clbench.cores import usable_cores
from clbench.data.packs import Entry
from clbench.data.splits import Sample, Split
from clbench.errors import InputError, raise_together
from clbench.progress import progress_bar

BATCH = 32
MAX_THREADS = 8
MAX_REPORTED = 10

_log = logging.getLogger(__name__)


def converted(split: Split, convert: Callable[[Sample], Entry], title: str) -> Iterator[Entry]:
    """Convert all samples, and report bad ones together so that users can mend them in one go."""

    def attempt(batch: list[Sample]) -> list[Entry | str]:
        results: list[Entry | str] = []
        for sample in batch:
            try:
                results.append(convert(sample))
            except InputError as error:
                results.append(str(error))
        return results

    count = split.count()
    _log.info("%s (%s images), once", title, f"{count:,}")
    problems: list[str] = []
    with progress_bar(title, count) as advance:
        for results in _in_threads(attempt, split.samples()):
            problems += (result for result in results if isinstance(result, str))
            if len(problems) >= MAX_REPORTED:
                break
            yield from (result for result in results if isinstance(result, Entry))
            advance(len(results))
    raise_together(problems[:MAX_REPORTED])


def _in_threads(
    work: Callable[[list[Sample]], list[Entry | str]], samples: Iterable[Sample]
) -> Iterator[list[Entry | str]]:
    """Like Executor.map over batches, but reads ahead only a little, so that memory stays flat."""
    threads = min(usable_cores(), MAX_THREADS)
    remaining = iter(samples)
    pending: deque[Future[list[Entry | str]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        while batch := list(islice(remaining, BATCH)):
            pending.append(pool.submit(work, batch))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
