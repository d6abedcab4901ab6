"""Submit tasks to a Dask cluster, and map jobs over it."""

import asyncio
import uuid
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import Any

from svmflow.parallel.dask_client import (
    MonitoredClient,
    get_code_version,
    require_version,
    validate_versions,
)
from svmflow.parallel.threads import limit_threads, run_cancellable
from svmflow.parallel.workers import (
    SMALL_JOB_ENTRIES,
    Item,
    ProgressCallback,
    Result,
    Shared,
    Task,
    Workers,
)

_MIN_REMOTE_ENTRIES = 500_000


class Tasks:
    def __init__(self, monitored_client: MonitoredClient) -> None:
        self._monitored_client = monitored_client
        self._client = monitored_client.client
        self._last_shared: tuple[object, Any] = None, None
        validate_versions(monitored_client)

    def list_thread_addresses(self) -> list[str]:
        """Return each worker's address, repeated once per thread."""
        return [
            address
            for address, count in self._monitored_client.fetch_thread_counts().items()
            for _ in range(count)
        ]

    def upload(self, value: object) -> Any:
        """Upload `value` once. Unlike scattered data, it survives the loss of every worker."""
        if self._last_shared[0] is not value:  # Consecutive class pairs use the same X.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                self._last_shared = value, self.submit(_unwrap, _OpaqueValue(value))
        return self._last_shared[1]

    def submit(
        self, function: Callable[..., Any], *arguments: Any, worker_address: str | None = None
    ) -> Any:
        with self._monitored_client.translate_errors():
            return self._client.submit(
                _run_task,
                get_code_version(),
                function,
                *arguments,
                key=f"svmflow{function.__name__}-{uuid.uuid4().hex}",
                workers=worker_address,
                allow_other_workers=worker_address is not None,
            )

    def gather(self, futures: list[Any], on_wait: Callable[[], None]) -> list[Any]:
        self._wait_for_futures(futures, on_wait)  # A cancelled gather logs tracebacks.
        return self._monitored_client.wait(partial(self._client.gather, futures))

    def call_remote_functions(self, futures: list[Any], *arguments: Any) -> list[Any]:
        """Call the function that each future holds, on the worker that stores it.

        Dask batches a task's messages, which adds 10 ms. `Client.run` has a fraction of that
        latency.
        """
        results: dict[str, Any] = {}
        while missing := [future for future in futures if future.key not in results]:
            self._wait_for_futures(missing)  # Dask recomputes the futures of a dead worker.
            keys = [future.key for future in missing]
            call = partial(
                self._client.run, _call_stored_functions, keys, *arguments, on_error="return"
            )
            for reply in self._monitored_client.wait(call).values():
                if isinstance(reply, dict):
                    results |= reply
                elif not isinstance(reply, OSError):  # OSError means that the worker was lost.
                    raise reply
        if errors := [result for result in results.values() if isinstance(result, BaseException)]:
            raise errors[0]
        return [results[future.key] for future in futures]

    def _wait_for_futures(
        self, futures: list[Any], on_wait: Callable[[], None] = lambda: None
    ) -> None:
        if all(future.status == "finished" for future in futures):
            return
        # Raised outside `wait`, so that a task's OSError is not reported as a lost scheduler.
        if error := self._monitored_client.wait(partial(_find_first_error, futures), on_wait):
            raise error


async def _find_first_error(futures: list[Any]) -> BaseException | None:
    from distributed import KilledWorker

    for future in futures:
        error = await future.exception()
        if isinstance(error, KilledWorker | CancelledError):
            raise error
        if error:
            return error
        if future.cancelled():
            raise CancelledError
    return None


class _OpaqueValue:
    """Prevents Dask from traversing a value in search of futures."""

    def __init__(self, value: object) -> None:
        self.value = value


def _unwrap(wrapper: _OpaqueValue) -> object:
    return wrapper.value


def _run_task(version: str, function: Callable[..., Any], *arguments: Any) -> Any:
    from distributed import Reschedule, get_worker

    worker = get_worker()  # It may have joined since the versions were checked.
    require_version(f"the Dask worker at {worker.address}", get_code_version(), version)
    task = worker.state.tasks[worker.get_current_task()]
    try:
        # Dask runs one task per worker thread, and cannot interrupt a running task.
        with run_cancellable(lambda: task.state == "cancelled"):
            return function(*arguments)
    except CancelledError:
        raise Reschedule from None  # Dask discards the task unless it is requested again.


async def _call_stored_functions(
    keys: list[str], *arguments: Any, dask_worker: Any
) -> dict[str, Any]:
    def call(function: Callable[..., Any]) -> Any:
        with limit_threads(1):
            return function(*arguments)

    stored_keys = [key for key in keys if key in dask_worker.data]
    loop = asyncio.get_running_loop()
    calls = [
        loop.run_in_executor(dask_worker.executor, call, dask_worker.data[key])
        for key in stored_keys
    ]
    return dict(zip(stored_keys, await asyncio.gather(*calls, return_exceptions=True), strict=True))


class Cluster(Workers):
    tasks: Tasks

    def __init__(self, tasks: Tasks, progress: ProgressCallback) -> None:
        super().__init__(progress)
        self.tasks = tasks

    def with_progress(self, progress: ProgressCallback) -> "Cluster":
        return Cluster(self.tasks, progress)

    def map(
        self,
        task: Task[Shared, Item, Result],
        shared: Shared,
        items: Sequence[Item],
        entry_count: int,
    ) -> list[Result]:
        if len(items) * entry_count < _MIN_REMOTE_ENTRIES:
            return Workers(self.progress).map(task, shared, items, entry_count)
        has_idle_threads = entry_count > SMALL_JOB_ENTRIES and len(items) < len(
            self.tasks.list_thread_addresses()
        )
        if len(items) == 1 or has_idle_threads:
            return self._map_sequentially(task, shared, items)
        shared_future = self.tasks.upload(shared)
        futures = [self.tasks.submit(_run_item, task, shared_future, item) for item in items]
        return self.tasks.gather(
            futures, lambda: self.progress(sum(future.done() for future in futures) / len(items))
        )


def _run_item(task: Task[Shared, Item, Result], shared: Shared, item: Item) -> Result:
    return task(shared, item, Workers())
