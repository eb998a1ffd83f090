"""What this machine's processors can do."""

from functools import cache

#: LLVM's names for the instructions that multiply bfloat16: x86's two, and Arm's.
BFLOAT16_FEATURES = ("avx512bf16", "amx-bf16", "bf16")


@cache
def multiplies_bfloat16(device_type: str) -> bool:
    """Return whether the hardware multiplies bfloat16. Where it is emulated, products are slower than in float32."""
    import torch
    from llvmlite.binding import get_host_cpu_features

    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = get_host_cpu_features()
    return any(features.get(name) for name in BFLOAT16_FEATURES)
