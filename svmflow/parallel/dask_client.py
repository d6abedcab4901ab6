"""A Dask client with timeouts, which converts cluster failures to InputError.

Dask's blocking calls never return if the scheduler dies or hangs. The client therefore runs on
its own event loop, while the calling thread polls the cluster.

The scheduler and the workers must have the same Python and svmflow versions as the client.
"""

import asyncio
import concurrent.futures
import importlib
import logging
import platform
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import svmflow
from svmflow.errors import InputError, sanitize_text
from svmflow.utils.storage import compute_source_digest

TIMEOUT_SECONDS = 10

_logger = logging.getLogger(__name__)


class MonitoredClient:
    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ImportError:
            raise InputError(
                "a Dask scheduler is set, but svmflow's `cluster` extra is not installed. "
                "Run `pip install distributed`, or unset the scheduler's address."
            ) from None
        self.address = address.strip().rstrip("/")
        self.client: Any = None
        self._heartbeats: dict[str, tuple[float, float]] = {}
        self._runner = distributed.utils.LoopRunner()
        self._runner.start()
        try:
            self._schedule(self._connect, TIMEOUT_SECONDS).result()
        except BaseException as error:
            self.close()
            if not isinstance(error, Exception):
                raise
            raise InputError(
                f"no Dask scheduler answers at {sanitize_text(self.address)} "
                f"({sanitize_text(str(error)) or 'timed out'}). Start one with `dask "
                "scheduler --host "
                "127.0.0.1`, and give the address that it prints, such as tcp://127.0.0.1:8786."
            ) from None

    async def _connect(self) -> None:
        from distributed import Client
        from distributed.comm import resolve_address

        resolve_address(self.address)  # Raises immediately on a malformed address.
        self.client = Client(self.address, asynchronous=True, set_as_default=False)
        await self.client

    def close(self) -> None:
        if self.client is not None:
            with suppress(TimeoutError, OSError, concurrent.futures.CancelledError):
                self._schedule(self.client.close, timeout_seconds=1).result()
            self.client.status = "closed"  # Otherwise its finalizer waits for the scheduler again.
        self._runner.stop()

    def wait(
        self, operation: Callable[[], Awaitable[Any]], on_wait: Callable[[], None] = lambda: None
    ) -> Any:
        """Return the result of `operation`, with no timeout while the cluster responds."""
        future = self._schedule(operation)
        try:
            while not concurrent.futures.wait([future], timeout=1).done:
                self.fetch_thread_counts()
                on_wait()
            with self.translate_errors():
                return future.result()
        finally:
            future.cancel()

    def fetch_thread_counts(self) -> dict[str, int]:
        """Return the thread count by worker address. Waits TIMEOUT_SECONDS for a first worker."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not (workers := self._fetch_worker_info()):
            if time.monotonic() > deadline:
                raise InputError(
                    f"the Dask cluster at {self.address} has no workers. "
                    f"Start one with `dask worker {self.address}`."
                )
            time.sleep(0.2)
        for address, worker in workers.items():
            self._check_heartbeat(address, worker["last_seen"])
        return {address: worker["nthreads"] for address, worker in sorted(workers.items())}

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        from distributed import KilledWorker
        from distributed.client import ClosedClientError

        cancellation_errors = asyncio.CancelledError, concurrent.futures.CancelledError
        try:
            yield
        except KilledWorker:
            raise InputError(
                "several Dask workers died on one task. Check their logs and memory limits."
            ) from None
        except (OSError, ClosedClientError, *cancellation_errors):
            raise InputError(
                f"lost the Dask scheduler at {self.address}. Restart it, and run again."
            ) from None

    def _fetch_worker_info(self) -> dict[str, Any]:
        with self.translate_errors():
            if self.client.status != "running":
                raise ConnectionError
            # Double the timeout: a scheduler responds slowly while it receives a large table.
            reply = self._schedule(self.client.scheduler.identity, 2 * TIMEOUT_SECONDS)
            return reply.result()["workers"]

    def _check_heartbeat(self, worker: str, heartbeat: float) -> None:
        """Warn once about a worker with no heartbeat. Dask's worker-ttl decides its removal."""
        last_heartbeat, deadline = self._heartbeats.get(worker, (None, 0.0))
        if heartbeat != last_heartbeat:
            self._heartbeats[worker] = heartbeat, time.monotonic() + TIMEOUT_SECONDS
        elif time.monotonic() > deadline:
            self._heartbeats[worker] = heartbeat, float("inf")
            _logger.warning(
                "The Dask worker at %s is unresponsive. Waiting for it to recover or be removed.",
                worker,
            )

    def _schedule(
        self, operation: Callable[[], Awaitable[Any]], timeout_seconds: float | None = None
    ) -> "concurrent.futures.Future[Any]":
        async def run_with_timeout() -> Any:
            return await asyncio.wait_for(operation(), timeout_seconds)

        return asyncio.run_coroutine_threadsafe(run_with_timeout(), self._runner.loop.asyncio_loop)


# No task imports these, so editing them requires no restart of the cluster.
_CLIENT_ONLY_PACKAGES = ("cli", "project", "report", "template", "__pycache__")


@cache
def get_code_version() -> str:
    """Return the version with a digest of the code that tasks run, which a project may edit."""
    children = sorted(Path(svmflow.__file__).parent.iterdir())
    packages = [
        child for child in children if child.is_dir() and child.name not in _CLIENT_ONLY_PACKAGES
    ]
    python = _to_minor_version(platform.python_version())
    return f"{svmflow.__version__}+{compute_source_digest(*packages)[:8]} on Python {python}"


def validate_versions(monitored_client: MonitoredClient) -> None:
    # Nested, so that it is pickled by value for a process that may not have svmflow.
    def get_installed_version() -> str:
        try:
            module = importlib.import_module("svmflow.parallel.dask_client")
        except ImportError:
            return "missing, or older"
        return module.get_code_version()

    client = monitored_client.client
    monitored_client.fetch_thread_counts()
    _validate_python_versions(
        monitored_client
    )  # First, because pickling by value requires the same Python version.
    for worker_address, version in monitored_client.wait(
        partial(client.run, get_installed_version, on_error="ignore")
    ).items():
        require_version(f"the Dask worker at {worker_address}", version, get_code_version())
    # The scheduler unpickles every task.
    on_scheduler = monitored_client.wait(partial(client.run_on_scheduler, get_installed_version))
    require_version("the Dask scheduler", on_scheduler, get_code_version())


def require_version(process_name: str, actual: str, expected: str) -> None:
    if actual != expected:
        raise InputError(
            f"the svmflow version on {process_name} is {actual}, but here it is {expected}. "
            "Restart it from a copy of this code."
        )


def _validate_python_versions(monitored_client: MonitoredClient) -> None:
    reports = monitored_client.wait(monitored_client.client.get_versions)
    reports_by_process = {"the Dask scheduler": reports["scheduler"]} | {
        f"the Dask worker at {worker_address}": report
        for worker_address, report in reports["workers"].items()
    }
    expected = _to_minor_version(platform.python_version())
    for process_name, report in reports_by_process.items():
        if report and (actual := _to_minor_version(report["host"]["python"])) != expected:
            raise InputError(
                f"{process_name} runs Python {actual}, but this is Python {expected}. "
                "Use the same version on both."
            )


def _to_minor_version(version: str) -> str:
    return ".".join(version.split(".")[:2])
