"""A real Dask scheduler and workers, as separate processes on the loopback interface."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from distributed import Client

_ROOT = Path(__file__).resolve().parents[1]
_LOOPBACK_ARGUMENTS = (
    "--host",
    "127.0.0.1",
    "--no-dashboard",
    "--dashboard-address",
    "127.0.0.1:0",
)


@dataclass
class LocalCluster:
    address: str = ""
    processes: list["subprocess.Popen[bytes]"] = field(default_factory=list)

    def start(self, *arguments: str, directory: Path = _ROOT) -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-m", "dask", *arguments, *_LOOPBACK_ARGUMENTS]
        self.processes.append(subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL))
        return self.processes[-1]

    def add_worker(self, directory: Path = _ROOT) -> "subprocess.Popen[bytes]":
        with Client(self.address, set_as_default=False) as client:
            existing_workers = set(client.nthreads())
            worker = self.start(
                "worker", self.address, "--nthreads", "1", "--no-nanny", directory=directory
            )
            while not set(client.nthreads()) - existing_workers:
                _poll_process(worker)
        return worker


@contextmanager
def start_local_cluster(worker_count: int) -> Iterator[LocalCluster]:
    cluster = LocalCluster()
    with tempfile.TemporaryDirectory() as temporary_directory:
        try:
            scheduler_file = Path(temporary_directory, "scheduler.json")
            scheduler = cluster.start(
                "scheduler", "--port", "0", "--scheduler-file", str(scheduler_file)
            )
            while not (scheduler_file.exists() and scheduler_file.read_text().endswith("}")):
                _poll_process(scheduler)
            cluster.address = json.loads(scheduler_file.read_text())["address"]
            for _ in range(worker_count):
                cluster.add_worker()
            yield cluster
        finally:
            for process in cluster.processes:
                process.kill()
                process.wait()


def _poll_process(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is not None:
        raise RuntimeError(f"{process.args!r} exited during startup")
    time.sleep(0.05)
