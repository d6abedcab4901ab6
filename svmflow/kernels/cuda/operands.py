"""Copy operands to and from the GPU, and launch the programs."""

import math
import threading
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from svmflow.kernels.cuda import programs
from svmflow.utils.types import FloatArray, IndexArray

Tensor = Any

_IS_INTERPRETED = triton.knobs.runtime.interpret
_DEVICE = "cpu" if _IS_INTERPRETED else "cuda"
_LAUNCH_LOCK = threading.Lock()  # Triton's compiler and interpreter have global state.
_MIN_PROGRAM_COUNT = 1024  # With fewer row tiles, the columns are divided to fill the GPU.


class PackedRows(NamedTuple):
    values: Tensor  # `programs` gives each method's layout.
    factors: Tensor  # One for each row or, for the learned kernel, its parameters.
    offsets: Tensor
    stride: int  # Between features, in the layout (feature, row).


class Selection(NamedTuple):
    """Rows or columns of a product: `size` indices into `packed`, padded to whole tiles."""

    packed: PackedRows
    indices: Tensor
    size: int  # Without the padding.


class Tile(NamedTuple):
    rows: int
    columns: int
    features: int
    warp_count: int
    stage_count: int


def get_free_bytes() -> int:
    """Return the GPU memory that this process can still allocate."""
    if _IS_INTERPRETED:
        return 2**30
    cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return torch.cuda.mem_get_info()[0] + cached


def to_tensor(array: NDArray[Any]) -> Tensor:
    # A read-only array is copied first, since PyTorch has no read-only tensors.
    source = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    return source.to(_DEVICE, non_blocking=True)


def to_array(tensor: Tensor) -> NDArray[Any]:
    """Copy through pinned memory, which PyTorch caches: it transfers several times faster."""
    target = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=not _IS_INTERPRETED)
    return target.copy_(tensor).numpy()


def _pad(array: NDArray[Any], multiple: int, dtype: Any) -> Tensor:
    padded = np.zeros(len(array) + -len(array) % multiple, dtype)
    padded[: len(array)] = array
    return to_tensor(padded)


def _has_large_shared_memory() -> bool:
    """Whether three stages of the largest tile fit, as they do on an H100 but not on an A100."""
    if _IS_INTERPRETED:
        return True
    return torch.cuda.get_device_properties().shared_memory_per_block_optin >= 192 * 2**10


def select_tile(method: int, feature_count: int, dtype: Any) -> Tile:
    """Return a tile whose operands fit the registers and the shared memory."""
    if method == programs.SPLIT_DOT:
        if feature_count <= 32:
            return Tile(128, 64, max(triton.next_power_of_2(feature_count), 16), 4, 3)
        return Tile(128, 128, 64, 8, 3) if _has_large_shared_memory() else Tile(128, 64, 32, 8, 3)
    if method == programs.DOT:
        return Tile(64, 32, 16, 4, 3) if feature_count <= 16 else Tile(64, 64, 32, 4, 3)
    if method == programs.LEARNED:  # It has three accumulators for each entry.
        return Tile(128, 32, 1, 4, 1) if dtype is np.float32 else Tile(64, 32, 1, 4, 1)
    return Tile(128, 64, 1, 4, 1) if dtype is np.float32 else Tile(64, 32, 1, 4, 1)


class Evaluator(ABC):
    """Launches the programs for one kernel in one precision. A subclass packs the rows."""

    # The roundings in a sum over the features beyond the CPU's; see docs/mathematics.md.
    extra_roundings = 0.0

    def __init__(
        self, method: int, feature_count: int, dtype: Any, nonlinearity: int = 0, degree: int = 1
    ) -> None:
        self._method, self._dtype = method, dtype
        self._tensor_dtype = torch.float32 if dtype is np.float32 else torch.float64
        self.tile = tile = select_tile(method, feature_count, dtype)
        self._feature_count = feature_count + -feature_count % tile.features
        self._constants = {
            "METHOD": method,
            "NONLINEARITY": nonlinearity,
            "DEGREE": degree,
            "FEATURE_COUNT": self._feature_count,
            "TILE_ROWS": tile.rows,
            "TILE_COLUMNS": tile.columns,
            "TILE_FEATURES": tile.features,
            "num_warps": tile.warp_count,
            "num_stages": tile.stage_count,
            "enable_fp_fusion": True,
        }

    @abstractmethod
    def pack(self, X: Tensor, norms: FloatArray) -> PackedRows: ...

    def select(self, packed: PackedRows, indices: IndexArray) -> Selection:
        multiple = max(self.tile.rows, self.tile.columns)
        return Selection(packed, _pad(indices, multiple, np.int32), len(indices))

    def multiply(self, rows: Selection, columns: Selection, weights: FloatArray) -> FloatArray:
        """Return K[rows, columns] @ weights."""
        row_count, column_count = len(rows.indices), len(columns.indices)
        row_tiles, column_tiles = row_count // self.tile.rows, column_count // self.tile.columns
        span = math.ceil(column_tiles / math.ceil(_MIN_PROGRAM_COUNT / row_tiles))
        span_count = math.ceil(column_tiles / span)
        out = torch.empty((span_count, row_count), dtype=torch.float64, device=_DEVICE)
        arguments = out, _pad(weights, column_count, self._dtype), column_count, span
        self._launch(programs.multiply[row_tiles, span_count], rows, columns, *arguments)
        return to_array(out.sum(0) if span_count > 1 else out[0])[: rows.size]

    def tabulate(self, rows: Selection, columns: Selection) -> Tensor:
        """Return K[rows, columns] transposed, with the padding of both."""
        row_count, column_count = len(rows.indices), len(columns.indices)
        out = torch.empty((column_count, row_count), dtype=self._tensor_dtype, device=_DEVICE)
        grid = row_count // self.tile.rows, column_count // self.tile.columns
        self._launch(programs.tabulate[grid], rows, columns, out)
        return out

    def multiply_sparse(self, rows: Selection, columns: Selection, weights: Any) -> FloatArray:
        """Return weights @ K[columns, rows], for `weights` in CSR form, with a row per output."""
        entries, output_count = self.tabulate(rows, columns), len(weights[0]) - 1
        out = torch.empty((output_count, entries.shape[1]), dtype=torch.float64, device=_DEVICE)
        program = programs.sum_weighted_entries[entries.shape[1] // self.tile.rows, output_count]
        options = {"num_warps": 1, "enable_fp_fusion": True}
        with _LAUNCH_LOCK:
            program(entries, *map(to_tensor, weights), out, self.tile.rows, **options)
        return to_array(out)[:, : rows.size]

    def _launch(self, program: Any, rows: Selection, columns: Selection, *arguments: Any) -> None:
        operands = tuple(rows.packed), rows.indices, tuple(columns.packed), columns.indices
        with _LAUNCH_LOCK:
            program(*operands, *arguments, **self._constants)
