"""The compile cache, on a loop that is quick to compile."""

import gc
import os
import subprocess
import sys

import numba
import numpy as np
import pytest

from svmflow.kernels.codegen import defer_code_generation
from svmflow.kernels.compiling import compile_loop, make_readonly_type, make_writable_type
from svmflow.kernels.matrix import FLOAT_TYPES
from tests.projects import ROOT

PROGRAM = """
import os, numba.core.event, numpy as np
from svmflow.solver.optimality import KktViolations
box = np.zeros(2) - 1, np.ones(2)
with numba.core.event.install_recorder("numba:compile") as compiles:
    arrays = np.zeros(2), np.array([3.0, 1.0]), *box, np.zeros(2, np.int64), 0.0
    gap = KktViolations(arrays, 1).gap
print(gap, bool(compiles.buffer))
"""


def has_compiled(cache, before=""):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache)}
    command = [sys.executable, "-c", before + PROGRAM]
    gap, answer = subprocess.check_output(command, cwd=ROOT, env=environment, text=True).split()
    assert gap == "2.0"
    return answer == "True"


def test_corrupted_cache_entry_is_recompiled(tmp_path):
    assert has_compiled(tmp_path)
    (entry,) = tmp_path.rglob("*.nbc")
    content, half = entry.read_bytes(), entry.stat().st_size // 2
    for corrupted in b"", content[:half], content[:half] + bytes(500) + content[half + 500 :]:
        entry.write_bytes(corrupted)
        assert has_compiled(tmp_path)
    assert not has_compiled(tmp_path)


@pytest.mark.parametrize("is_warm", [True, False])
def test_read_only_cache_is_used_if_warm(tmp_path, is_warm):
    # Root may write anywhere, so writing is made to fail as it does for others.
    read_only = f"""
import sys
def deny_writes(event, arguments):
    is_write = event == "os.mkdir" or (event == "open" and arguments[2] & 3)
    if is_write and str(arguments[0]).startswith({str(tmp_path)!r}):
        raise PermissionError(13, "Permission denied")
sys.addaudithook(deny_writes)
"""
    if is_warm:
        has_compiled(tmp_path)
    assert has_compiled(tmp_path, read_only) != is_warm
    assert any(tmp_path.iterdir()) == is_warm


def test_loop_compiles_only_declared_signatures():
    def write_sum(values, out):
        out[0] = values[0] + values[1]

    signatures = [(make_readonly_type(t), make_writable_type(t)) for t in FLOAT_TYPES]
    loop = compile_loop(*signatures)(write_sum)
    for dtype in np.float64, np.float32, np.float64:
        for is_writable in True, False:
            values, out = np.array([1, 2], dtype), np.zeros(1, dtype)
            values.flags.writeable = is_writable
            loop(values, out)
            assert out[0] == 3
    assert loop.signatures == signatures[::-1]
    with pytest.raises(TypeError, match="no signature of write_sum accepts"):
        loop(np.ones(2, np.int64), np.zeros(1))


def test_other_numba_code_is_unaffected():
    with defer_code_generation():
        assert numba.njit(lambda value: max(value, 0.0))(1.0) == 1
    find_max = numba.njit(lambda values: max(np.cumsum(values)[-1], 0.0))
    assert find_max(np.ones(3)) == 3
    assert gc.isenabled()


def test_background_process_fills_the_cache(tmp_path):
    program = """
import time, numba.core.event
from svmflow.kernels.background import compile_in_background
from svmflow.kernels.dense_layout import pack_pairs, write_norms
write_norms.compile(write_norms.declared_signatures[0])  # Creates the cache directory.
compile_in_background([(pack_pairs, 1)])
while not pack_pairs.get_cache_path(1).exists():
    time.sleep(0.05)
with numba.core.event.install_recorder("numba:compile") as compiles:
    pack_pairs.compile(pack_pairs.declared_signatures[1])
assert not compiles.buffer
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_NUM_THREADS": "2"}
    subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, env=environment, timeout=120, check=True
    )


def test_no_loop_is_loaded_or_compiled_after_warm_up():
    program = """
import numpy as np
from svmflow.kernels.compiling import _Loop
from svmflow.kernels.definitions import Kernel
from svmflow.kernels.expansion import Expansion
X, indices = np.random.default_rng(0).random((200, 3)), np.arange(200)
expansion = Expansion(Kernel("rbf", 1.0), X, indices, 0 * indices, np.ones(200), np.zeros(1))
expansion.warm_up()
_Loop.compile = None
for tol in 1e-3, 1e-12:
    expansion.evaluate(X[:1], tol), expansion.evaluate(X, tol)
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
