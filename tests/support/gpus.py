from snugllm.spec.machine import Gpu
from snugllm.spec.sizes import MIB


def _gpu(name, arch, shared_memory, multiprocessors, mib):
    return Gpu(name, arch, shared_memory, multiprocessors, mib * MIB, mib * MIB)


A100 = _gpu("A100", "sm_80", 166912, 108, 81157)
RTX_3090 = _gpu("RTX 3090", "sm_86", 101376, 82, 24121)
RTX_4090 = _gpu("RTX 4090", "sm_89", 101376, 128, 24080)
H100 = _gpu("H100", "sm_90", 232448, 132, 81007)
B200 = _gpu("B200", "sm_100", 232448, 148, 182631)
RTX_5090 = _gpu("RTX 5090", "sm_120", 101376, 170, 32109)
MI300X = _gpu("MI300X", "gfx942", 65536, 304, 196592)
MI355X = _gpu("MI355X", "gfx950", 163840, 256, 294896)

EACH_ARCHITECTURE = [A100, RTX_3090, RTX_4090, H100, B200, RTX_5090, MI300X, MI355X]
