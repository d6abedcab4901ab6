"""Peer estimators, each in a subprocess of a Python 3.14 environment.

CatBoost and oneDAL have no build for Python 3.15. The subprocess times each call itself, so a
duration excludes the transfer of the arrays.
"""

import os
import pickle
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from benchmarks.cases import ROOT
from benchmarks.measure import THREAD_COUNT, TimedResult

PEER_PYTHON = Path(os.environ.get("SVMFLOW_PEER_PYTHON", ROOT / ".venv-peers/bin/python"))
_SETUP_COMMAND = (
    "python3.14 -m venv .venv-peers && .venv-peers/bin/pip install -r "
    "benchmarks/requirements-peers.txt"
)


@dataclass(frozen=True)
class Peer:
    class_name: str
    requests: IO[bytes]
    responses: IO[bytes]

    def wrap_in_grid_search(self, grid: dict[str, Any], folds: list[Any]) -> None:
        """Replace the estimator by a `GridSearchCV` of a scaler and the estimator."""
        self._call("wrap_in_grid_search", grid, folds)

    def fit(self, X: Any, y: Any) -> TimedResult:
        return self._call("fit", X, y)

    def predict(self, method: str, X: Any) -> TimedResult:
        """Call `method`, such as "decision_function", on `X`."""
        return self._call("predict", method, X)

    def fetch_model(self) -> Any:
        """Return the parameters and fitted attributes, on an object with the same class name."""
        return type(self.class_name, (SimpleNamespace,), {})(**self._call("get_attributes").value)

    def _call(self, method: str, *arguments: Any) -> TimedResult:
        pickle.dump((method, arguments), self.requests)
        self.requests.flush()
        try:
            return TimedResult(*pickle.load(self.responses))
        except EOFError:
            raise RuntimeError(f"the peer {self.class_name} exited during {method}.") from None


@contextmanager
def start_peer(path: str, params: dict[str, Any]) -> Iterator[Peer]:
    """Start the estimator at the import `path`, such as "sklearnex.svm.SVC"."""
    if not PEER_PYTHON.exists():
        raise SystemExit(f"{PEER_PYTHON} does not exist. In {ROOT}, run:\n  {_SETUP_COMMAND}")
    # With -I, neither PYTHONPATH nor the script's directory can supply a module.
    command: list[str | Path] = [PEER_PYTHON, "-I", Path(__file__).with_name("peer_worker.py")]
    environment = os.environ | {"OMP_NUM_THREADS": str(THREAD_COUNT)}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
    ) as process:
        assert process.stdin is not None
        assert process.stdout is not None
        peer = Peer(path.rpartition(".")[2], process.stdin, process.stdout)
        peer._call("create_model", path, params, THREAD_COUNT)
        yield peer
