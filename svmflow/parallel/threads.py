"""Thread parallelism for the compiled loops, which release the GIL.

numba's threading layers abort under concurrent callers or fail after `fork`, so this uses a
ThreadPoolExecutor.
"""

import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

# Work is measured in multiply-adds, about 30 per nanosecond.
_MIN_PARALLEL_WORK = 4e6  # Below this, waking a thread costs more than it saves.
_MAX_CHUNK_WORK = 1e9  # KeyboardInterrupt is handled between chunks.


@dataclass(frozen=True)
class _JobGroup:
    """What the concurrent jobs of one `parallel_map`, and the calls nested in them, share."""

    is_cancelled: Callable[[], bool]
    # An item for each thread that has no job, and that a nested call may use. `pop` is atomic.
    idle_threads: list[None] = field(default_factory=list)
    interpreter_lock: "threading.RLock" = field(default_factory=threading.RLock)


_thread_limit: ContextVar[int | None] = ContextVar("thread_limit", default=None)
_job_group: ContextVar[_JobGroup | None] = ContextVar("job_group", default=None)
_held_lock: ContextVar["threading.RLock | None"] = ContextVar("held_lock", default=None)


@cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="svmflow")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)


def get_thread_count() -> int:
    """Return the number of threads available in the current context."""
    if (group := _job_group.get()) is not None:
        return 1 + len(group.idle_threads)
    # joblib sets this variable in its workers to prevent oversubscription.
    environment_limit = os.environ.get("NUMBA_NUM_THREADS", "")
    return _thread_limit.get() or (
        max(int(environment_limit), 1) if environment_limit.isdecimal() else count_available_cores()
    )


def count_available_cores() -> int:
    """Return the number of cores in this process's CPU affinity mask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def _set_variable[Value](variable: ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def limit_threads(max_threads: int | None) -> AbstractContextManager[None]:
    return _set_variable(_thread_limit, max_threads)


def run_cancellable(is_cancelled: Callable[[], bool]) -> AbstractContextManager[None]:
    """Disable nested parallelism, and make `raise_if_cancelled` poll `is_cancelled`."""
    return _set_variable(_job_group, _JobGroup(is_cancelled))


def raise_if_cancelled() -> None:
    """Raise CancelledError if the job is cancelled. Only the main thread receives Ctrl-C."""
    if (group := _job_group.get()) is not None and group.is_cancelled():
        raise CancelledError


@contextmanager
def hold_interpreter() -> Iterator[None]:
    """Run Python code in one of the concurrent jobs at a time, and switch only in `call_unlocked`.

    NumPy releases the GIL in every operation on over 500 elements. Where those operations take
    microseconds, the context switches make two threads slower than one.
    """
    if (group := _job_group.get()) is None or _held_lock.get() is not None:
        yield
        return
    try:
        group.interpreter_lock.acquire()
        with _set_variable(_held_lock, group.interpreter_lock):
            yield
    finally:
        with suppress(RuntimeError):  # Ctrl-C interrupts a wait for the lock.
            group.interpreter_lock.release()


def call_unlocked[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function`, which releases the GIL, and let another job hold the interpreter."""
    if (lock := _held_lock.get()) is None:
        return function(*arguments)
    lock.release()
    try:
        return function(*arguments)
    finally:
        lock.acquire()


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Map `function` over `items` on this thread and the pool's.

    A nested call gets only the threads that the outermost call leaves idle.
    """
    results: dict[int, Result] = {}
    pending_indices = iter(range(len(items)))

    def process_pending() -> None:
        for index in pending_indices:
            raise_if_cancelled()
            results[index] = function(items[index])

    if min(get_thread_count(), len(items)) > 1:
        _run_on_threads(process_pending, len(items) - 1)
    else:
        process_pending()
    return [results[index] for index in range(len(items))]


def parallel_for(process_chunk: Callable[[range], None], count: int, work: float) -> None:
    """Process `range(count)` in parallel chunks. `work` is its total of multiply-adds."""
    if work < 2 * _MIN_PARALLEL_WORK or count == 1:
        process_chunk(range(count))
        return
    # Several chunks per thread balance the load if a thread starts late.
    target_chunk_count = 4 * max_threads if (max_threads := get_thread_count()) > 1 else 1
    chunk_count = max(min(target_chunk_count, work / _MIN_PARALLEL_WORK), work / _MAX_CHUNK_WORK)
    chunk_size = math.ceil(count / chunk_count)
    parallel_map(
        process_chunk,
        [range(start, min(start + chunk_size, count)) for start in range(0, count, chunk_size)],
    )


def _run_on_threads(process_pending: Callable[[], None], max_pool_threads: int) -> None:
    cancelled, parent = threading.Event(), _job_group.get()
    if parent is None:
        group = _JobGroup(cancelled.is_set, [None] * (get_thread_count() - 1))
    else:
        group = replace(parent, is_cancelled=lambda: cancelled.is_set() or parent.is_cancelled())
    futures: list[Future[None]] = []
    with suppress(IndexError):
        while len(futures) < max_pool_threads:
            group.idle_threads.pop()
            futures.append(Future())

    def run_until_cancelled() -> None:
        try:
            with _set_variable(_job_group, group):
                process_pending()
        except CancelledError:
            pass  # The thread that failed first raises the cause.
        except BaseException:
            cancelled.set()
            raise
        if parent is None:
            group.idle_threads.append(None)

    def run_in_pool(future: Future[None]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                run_until_cancelled()
                future.set_result(None)
            except BaseException as error:
                future.set_exception(error)

    # `submit` fails once the main thread has ended, and at the process's limit of threads. The
    # caller then does the remaining work. A failed call may have queued its task, so the futures
    # that track the pool's threads are created above.
    with suppress(RuntimeError):
        for future in futures:
            _get_pool().submit(run_in_pool, future)
    try:
        run_until_cancelled()
        for future in futures:
            if not future.cancel():
                call_unlocked(future.result)
    finally:
        cancelled.set()
    if parent is not None:
        parent.idle_threads.extend([None] * len(futures))
        raise_if_cancelled()
