"""A kernel may ask what it is being compiled for.

Triton's own `is_cuda` asks the driver, and so would be wrong in a plan for an absent GPU.
"""

from typing import Any

import triton
import triton.language as tl

if triton.knobs.runtime.interpret:

    def compiles_to_ptx() -> bool:
        return False

    def thread_count() -> int:
        return 128

else:

    @tl.core.builtin
    def compiles_to_ptx(_semantic: Any = None) -> bool:
        """Tell whether the kernel may use NVIDIA's instructions."""
        return tl.constexpr(_semantic.builder.options.backend_name == "cuda")  # type: ignore[no-any-return]

    @tl.core.builtin
    def thread_count(_semantic: Any = None) -> int:
        """Return the number of threads in a program."""
        options = _semantic.builder.options
        return tl.constexpr(options.num_warps * options.warp_size)  # type: ignore[no-any-return]
