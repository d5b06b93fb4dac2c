from snugllm.spec.machine import Gpu
from snugllm.spec.sizes import MIB

RTX_4090 = Gpu("RTX 4090", "sm_89", 101376, 128, 24080 * MIB, 24080 * MIB)
H100 = Gpu("H100", "sm_90", 232448, 132, 81007 * MIB, 81007 * MIB)
