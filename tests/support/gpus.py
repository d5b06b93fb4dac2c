from snugllm.spec.catalogue import find_gpu

A100, RTX_4090, H100, MI300X = map(find_gpu, ["a100-80gb", "rtx-4090", "h100", "mi300x"])

EACH_ARCHITECTURE = [A100, RTX_4090, H100, MI300X, *map(find_gpu, ["rtx-3090", "b200", "rtx-5090", "mi355x"])]
