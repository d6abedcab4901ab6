"""Run independent jobs on local threads or, through a subclass, on a Dask cluster.

`open_workers` selects between the two.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, TypeVar

from svmflow.parallel.threads import parallel_map

if TYPE_CHECKING:
    from svmflow.parallel.dask_cluster import Tasks

Shared = TypeVar("Shared")
Item = TypeVar("Item")
Result = TypeVar("Result")

ProgressCallback = Callable[[float], None]  # Receives the completed fraction, from 0 to 1.
Task = Callable[[Shared, Item, "Workers"], Result]

# A job's size is the entry count of its kernel matrix. Up to this size, jobs run in parallel on
# one core each. Above it, one job's kernel products use every core.
SMALL_JOB_ENTRIES = 10_000**2
_TINY_JOB_ENTRIES = 400**2  # Up to this size, jobs mostly hold the GIL and run serially.


def _ignore_progress(fraction: float) -> None:
    pass


class Workers:
    tasks: "Tasks | None" = None  # None without a cluster.

    def __init__(self, progress: ProgressCallback = _ignore_progress) -> None:
        self.progress = progress

    def with_progress(self, progress: ProgressCallback) -> "Workers":
        return Workers(progress)

    def with_progress_range(self, start: float, stop: float) -> "Workers":
        """Return workers whose progress maps to the range from `start` to `stop`."""
        return self.with_progress(lambda fraction: self.progress(start + fraction * (stop - start)))

    def map(
        self,
        task: Task[Shared, Item, Result],
        shared: Shared,
        items: Sequence[Item],
        entry_count: int,
    ) -> list[Result]:
        """Run `task` on each item. `entry_count` estimates the size of one job's kernel matrix."""
        if not _TINY_JOB_ENTRIES < entry_count <= SMALL_JOB_ENTRIES or len(items) == 1:
            return self._map_sequentially(task, shared, items)
        finished = itertools.count(1)

        def run_item(item: Item) -> Result:
            result = task(shared, item, Workers())
            self.progress(next(finished) / len(items))
            return result

        return parallel_map(run_item, items)

    def _map_sequentially(
        self, task: Task[Shared, Item, Result], shared: Shared, items: Sequence[Item]
    ) -> list[Result]:
        results = []
        for index, item in enumerate(items):
            results.append(
                task(
                    shared,
                    item,
                    self.with_progress_range(index / len(items), (index + 1) / len(items)),
                )
            )
            self.progress((index + 1) / len(items))
        return results


@contextmanager
def open_workers(address: str | None, progress: ProgressCallback) -> Iterator[Workers]:
    """Yield the Dask cluster at the scheduler `address`, or local threads without one."""
    if not address:
        yield Workers(progress)
        return
    # Imported lazily, so that a local stage does not import asyncio.
    from svmflow.parallel.dask_client import MonitoredClient
    from svmflow.parallel.dask_cluster import Cluster, Tasks

    with closing(MonitoredClient(address)) as client:
        yield Cluster(Tasks(client), progress)
