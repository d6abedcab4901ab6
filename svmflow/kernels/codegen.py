"""Generate machine code once per loop, and none for the functions that are inlined into it.

numba optimizes every function twice and generates its machine code, together with that of all its
callees. A function that is inlined five calls deep would therefore be compiled six times.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import llvmlite.binding as llvm
from numba.core import codegen, compiler_lock, registry

_PYTHON_WRAPPER_PREFIX = "_ZN7cpython"


class _LoopLibrary(codegen.JITCodeLibrary):
    """The code of one function. It stays LLVM IR unless Python can call the function."""

    _is_inlined = False  # A library that is loaded from the cache has machine code.

    def finalize(self) -> None:
        self._is_inlined = not any(
            function.name.startswith(_PYTHON_WRAPPER_PREFIX)
            for function in self._final_module.functions
        )
        super().finalize()

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        builder = self._codegen._pass_builder()
        if self._is_inlined:  # These cheap passes shrink the IR that every caller copies.
            passes = llvm.create_new_module_pass_manager()
            passes.add_always_inliner_pass()
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
        else:
            passes = builder.getModulePassManager()
        passes.run(self._final_module, builder)

    def _finalize_final_module(self) -> None:
        if self._is_inlined:
            self._finalize_dynamic_globals()
            self._finalized = True
        else:
            super()._finalize_final_module()

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0 if self._is_inlined else int(super().get_pointer_to_function(name))

    @property
    def codegen(self) -> Any:
        # Without machine code, there is no address at which to store the function's environment.
        return SimpleNamespace(set_env=lambda *_: None) if self._is_inlined else self._codegen


@contextmanager
def defer_code_generation() -> Iterator[None]:
    """Compile with `_LoopLibrary`. numba's lock keeps other threads from compiling meanwhile."""
    context = registry.cpu_target.target_context
    with compiler_lock.global_compiler_lock:
        context.refresh()  # Builds numba's runtime library, which needs its machine code.
        generator, was_collecting = context.codegen(), gc.isenabled()
        library_class, generator._library_class = generator._library_class, _LoopLibrary
        gc.disable()  # The compiler allocates millions of objects, and most of them stay alive.
        try:
            yield
        finally:
            generator._library_class = library_class
            if was_collecting:
                gc.enable()
