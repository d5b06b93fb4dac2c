"""A kernel may ask which compiler it is in, to use instructions that only one vendor has."""

from typing import Any

import triton
import triton.language as tl

if triton.knobs.runtime.interpret:

    def compiles_to_ptx() -> bool:
        return False

else:

    @tl.core.builtin  # type: ignore[untyped-decorator]
    def compiles_to_ptx(_semantic: Any = None) -> bool:  # type: ignore[misc]
        """Triton's own `is_cuda` asks the driver, and so would be wrong in a plan for an absent GPU."""
        return tl.constexpr(_semantic.builder.options.backend_name == "cuda")  # type: ignore[no-any-return]
