"""The GPUs that torch can really use. Ray also counts Apple's, and cards whose driver is too old for this torch."""

import shutil

from distgp.errors import InputError
from distgp.log import logger


def usable_cards() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def local_cards(device: str) -> int:
    """The GPUs of this machine that `--device` allows."""
    if device == "cpu":
        return 0
    count = usable_cards()
    if not count and device == "cuda":
        raise InputError("--device cuda: torch can use no GPU here. `distgp doctor` says why; or pass --device cpu.")
    if not count and shutil.which("nvidia-smi"):
        logger.warning(
            "this machine has an NVIDIA driver, but torch cannot use it. Using the CPU; run `distgp doctor`."
        )
    return count
