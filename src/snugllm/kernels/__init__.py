"""Each operation has a file, with its Triton source, its candidate tiles and its torch reference."""

from snugllm.system.requirements import require_triton

require_triton()
