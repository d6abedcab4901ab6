"""Compile with numba once per machine, independent of the source's path.

numba keys its cache by file path, so each DVC experiment, which runs in a new directory, would
recompile. It also misses edits to a function in another file, and executes corrupt entries. This
cache is keyed by the source's content, and verifies each entry against its digest.
"""

import contextlib
import hashlib
import inspect
import pickle
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, compiler, compiler_lock, registry, serialize
from numba.misc.appdirs import AppDirs

from svmflow.errors import InputError
from svmflow.kernels.codegen import defer_code_generation
from svmflow.parallel.threads import call_unlocked
from svmflow.utils.storage import atomic_write, compute_source_digest

# The loops allocate nothing, so they need no reference counting, and views of arrays are free.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
INLINE_OPTIONS = {**_OPTIONS, "no_cpython_wrapper": True}
_DIGEST_BYTES = hashlib.sha256().digest_size

Signature = tuple[Any, ...]  # The numba type of each argument.


class _ContentCache(caching.NullCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        root = numba.config.CACHE_DIR or AppDirs("svmflow", appauthor=False).user_cache_dir
        # A loop inlines code from its own package and from this one, and from no other.
        source = compute_source_digest(
            Path(__file__).parent, Path(inspect.getfile(function)).parent
        )
        self._directory = Path(root, f"svmflow-{source[:16]}")
        self._name = f"{function.__module__}.{function.__qualname__}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            content = self.get_path(signature, context.codegen()).read_bytes()
        except OSError:
            return None
        digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if digest != hashlib.sha256(code).digest():
            return None
        # numba would first load its whole library, and scipy's BLAS: a quarter of a second in
        # every process. Finished code that allocates nothing needs none of it.
        return compiler.CompileResult._rebuild(context, *pickle.loads(code))

    def save_overload(self, signature: Any, result: Any) -> None:
        code = serialize.dumps(result._reduce())
        path = self.get_path(signature, result.codegen)
        # With no writable cache, each process compiles.
        with contextlib.suppress(InputError), atomic_write(path) as file:
            file.write(hashlib.sha256(code).digest() + code)

    def get_path(self, signature: Any, codegen: Any) -> Path:
        versions = numba.__version__, llvmlite.__version__, sys.implementation.cache_tag
        key = hashlib.sha256(repr((signature, codegen.magic_tuple(), versions)).encode())
        return self._directory / f"{self._name}-{key.hexdigest()[:16]}.nbc"


def compile_inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that is inlined into loops. Only compiled code can call it."""
    return numba.njit(**INLINE_OPTIONS, forceinline=True)(function)


class _LoopCompiler(compiler.Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        with defer_code_generation():
            return super().compile_extra(function)


class _Loop(registry.CPUDispatcher):
    """A dispatcher that compiles only its declared signatures, each when it is first needed."""

    def __init__(self, function: Callable[..., Any], signatures: Sequence[Signature]) -> None:
        options = {**_OPTIONS, "nopython": True}
        super().__init__(function, targetoptions=options, pipeline_class=_LoopCompiler)
        self._cache = _ContentCache(function)
        self.declared_signatures = signatures
        self._entry_points: dict[Signature, Any] = {}  # By the exact types of the arguments.

    def __call__(self, *arguments: Any) -> Any:
        return call_unlocked(super().__call__, *arguments)

    @compiler_lock.global_compiler_lock
    def _compile_for_args(self, *arguments: Any) -> Any:
        """Return the code for `arguments`. numba calls this when their types are new to it."""
        types = tuple(map(self.typeof_pyval, arguments))
        if types not in self._entry_points:
            signature = self._select_signature(types)
            self._entry_points[types] = entry_point = self.compile(signature)
            if types != signature:  # For example, a writable array for a read-only one.
                self._insert([argument_type._code for argument_type in types], entry_point, False)
        return self._entry_points[types]

    def get_cache_path(self, signature_index: int) -> Path:
        signature = self.declared_signatures[signature_index]
        return self._cache.get_path(signature, self.targetctx.codegen())

    def _select_signature(self, types: Signature) -> Signature:
        for signature in self.declared_signatures:
            if len(types) == len(signature) and all(
                map(self.typingctx.can_convert, types, signature)
            ):
                return signature
        raise TypeError(f"no signature of {self.py_func.__name__} accepts {types}")


def compile_loop(*signatures: Signature) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compile a function that Python calls. Each of `signatures` compiles when first needed."""
    return lambda function: _Loop(function, signatures)


def make_readonly_type(element: Any, dimensions: int = 1) -> Any:
    """The numba type of a contiguous array that a loop only reads."""
    return numba.types.Array(element, dimensions, "C", readonly=True)


def make_writable_type(element: Any, dimensions: int = 1) -> Any:
    return numba.types.Array(element, dimensions, "C")
