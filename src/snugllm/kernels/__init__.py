"""One file an operation: its Triton source, tile candidates and torch reference."""

from snugllm.system.requirements import require_triton

require_triton()
