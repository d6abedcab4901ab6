"""Display the progress of long operations."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS_BEFORE_BAR = 0.3
_SECONDS_BETWEEN_LINES = 10


@contextmanager
def show_progress(label: str, is_visible: bool = True) -> Iterator[Callable[[float], None]]:
    """Yield a callback that takes the completed fraction, and display it on stderr if `is_visible`.

    A terminal gets a progress bar and a log gets periodic lines. Short operations print nothing.
    """
    display = _ProgressDisplay(label)
    if not is_visible:
        yield display.update
        return
    thread = threading.Thread(
        target=display.render_bar if sys.stderr.isatty() else display.log_lines
    )
    thread.start()
    try:
        yield display.update
    finally:
        display.finished.set()
        thread.join()


class _ProgressDisplay:
    def __init__(self, label: str) -> None:
        self.label = label
        self.fraction = 0.0
        self.finished = threading.Event()

    def update(self, fraction: float) -> None:
        self.fraction = min(max(self.fraction, fraction), 0.99)  # 100% would imply completion.

    def log_lines(self) -> None:
        started = time.monotonic()
        while not self.finished.wait(_SECONDS_BETWEEN_LINES):
            seconds = time.monotonic() - started
            print(f"{self.label}: {self.fraction:.0%} after {seconds:.0f} s", file=sys.stderr)

    def render_bar(self) -> None:
        if self.finished.wait(_SECONDS_BEFORE_BAR):
            return
        from rich.console import Console
        from rich.progress import Progress, TimeElapsedColumn

        columns = (*Progress.get_default_columns()[:-1], TimeElapsedColumn())
        console = Console(stderr=True)
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(self.label, total=1)
            while not self.finished.wait(0.1):
                bar.update(task, completed=self.fraction)
