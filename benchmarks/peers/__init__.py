"""Other engines and kernels, as the benchmarks call them: SGLang 0.5.23, FlashInfer 0.6.18.post1 and cuDNN."""

import os
import sys
from pathlib import Path

# With these, the peers need neither a network nor any compiled package but apache-tvm-ffi.
_ENVIRONMENT = {
    "FLASHINFER_NO_DOWNLOAD": "1",
    "FLASHINFER_USE_CUDA_NORM": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_ENABLE_JIT_DEEPGEMM": "0",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
    "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",
}
os.environ.update(_ENVIRONMENT | dict(os.environ))
sys.path.append(str(Path(__file__).with_name("stand_in")))  # Last, so that a real sgl_kernel wins.
