"""Measure durations and peak memory, and print Markdown tables."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

BRIEF_VARIABLE = "SVMFLOW_BRIEF_BENCHMARKS"  # An environment variable, which subprocesses inherit.
THREAD_COUNT = len(os.sched_getaffinity(0))
GIT_IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "benchmark"), ("EMAIL", "benchmark@example.org"))
}
_MAX_RUN_COUNT = 15


def is_brief() -> bool:
    return BRIEF_VARIABLE in os.environ


@dataclass(frozen=True)
class TimedResult:
    """The result of a job that measures its own duration."""

    seconds: float
    value: Any


@dataclass(frozen=True)
class Timing:
    durations: list[float]

    @property
    def seconds(self) -> float:
        return median(self.durations)

    def __str__(self) -> str:
        """Format the median, and half the range as a fraction of it."""
        spread = (max(self.durations) - min(self.durations)) / 2 / self.seconds
        return f"{self.seconds:.3g}" + (f" ±{spread:.0%}" if len(self.durations) > 1 else "")


def time_interleaved(jobs: Mapping[str, Callable[[], object]]) -> dict[str, Timing]:
    """Time `jobs` in rotation, so that load affects all equally. Only slow jobs run once."""
    durations: dict[str, list[float]] = {name: [] for name in jobs}
    # Fast jobs run until their total reaches `min_seconds`.
    min_seconds, slow_job_seconds = (0.5, 1.5) if is_brief() else (1.5, 20)
    for round_index in range(_MAX_RUN_COUNT):
        for name, job in jobs.items():
            is_done = sum(durations[name]) > (
                min_seconds if round_index >= 3 else slow_job_seconds * round_index
            )
            if not is_done:
                start_time = time.perf_counter()
                result = job()
                elapsed = time.perf_counter() - start_time
                durations[name].append(
                    result.seconds if isinstance(result, TimedResult) else elapsed
                )
    return {name: Timing(seconds) for name, seconds in durations.items()}


@dataclass(frozen=True)
class ProcessResult:
    seconds: float
    megabytes: float
    output: str


# On Linux a child inherits its parent's peak RSS, so a small launcher starts the command.
_LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run_process(
    *command: str | Path, directory: Path | None = None, **variables: str
) -> ProcessResult:
    """Run `command` with this Python first on PATH, and measure its duration and peak RSS."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    completed = subprocess.run(
        [sys.executable, "-c", _LAUNCHER_SCRIPT, *command],
        cwd=directory,
        env={**os.environ, "PATH": path, "PYTHONDONTWRITEBYTECODE": "", **variables},
        capture_output=True,
        text=True,
        check=False,
    )
    if completed.returncode:
        raise RuntimeError(f"{command} failed:\n{completed.stdout}{completed.stderr}")
    output, _, last_line = completed.stdout.strip().rpartition("\n")
    seconds, kilobytes = map(float, last_line.split())
    return ProcessResult(seconds, kilobytes * 1024 / 1e6, output)


def print_heading(title: str, columns: Sequence[str]) -> None:
    print(f"\n## {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
