"""Compile loops on a second core. numba compiles under a global lock, so this takes a process.

The process only fills the cache. A loop that is not there when it is called compiles as usual.
"""

import atexit
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from svmflow.parallel.threads import get_thread_count


def compile_in_background(loops: Sequence[tuple[Any, int]]) -> None:
    """Start compiling the uncached `loops`: each is a loop and the index of a signature."""
    missing = [(loop, index) for loop, index in loops if not loop.get_cache_path(index).exists()]
    # In an application that embeds Python, `sys.executable` is that application.
    is_python = Path(sys.executable or "").name.startswith("python")
    if not missing or not is_python or get_thread_count() == 1:
        return
    cache_directory = missing[0][0].get_cache_path(0).parent
    if not os.access(cache_directory, os.W_OK):
        return
    names = [f"{loop.__module__}:{loop.__name__}/{index}" for loop, index in missing]
    with suppress(OSError):
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *names],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        atexit.register(_stop_process, process)


def _stop_process(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


def _compile_loops(names: Sequence[str]) -> None:
    for name in names:
        loop_name, _, index = name.partition("/")
        loop = resolve_name(loop_name)
        loop.compile(loop.declared_signatures[int(index)])


if __name__ == "__main__":
    _compile_loops(sys.argv[1:])
