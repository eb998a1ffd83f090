"""Named tensors on disk, as safetensors. Reading them runs no code."""

import hashlib
from collections.abc import Mapping

import safetensors.torch
from torch import Tensor

from distgp.errors import InputError
from distgp.io.document import Checksum, Document
from distgp.io.location import Location

Tensors = dict[str, Tensor]


def save_tensors(folder: Location, name: str, tensors: Mapping[str, Tensor]) -> dict[str, Checksum]:
    """Write tensors to the file `name` in `folder`, and return its entry for `Document.files`."""
    copies = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in tensors.items()}
    (folder / name).write(safetensors.torch.save(copies))
    return {name: Checksum.of(folder / name)}


def load_tensors(folder: Location, document: Document, name: str) -> Tensors:
    """Read the tensors of the file `name`, after confirming its checksum in `document`."""
    try:
        return safetensors.torch.load(document.verified(folder, name).read())
    except safetensors.SafetensorError as error:
        raise InputError(f"{folder / name} is damaged: it is not a safetensors file ({error}).") from None


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """Return a hash of the tensors' names, shapes and values."""
    checksum = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        checksum.update(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode())
        checksum.update(tensor.detach().cpu().contiguous().numpy().tobytes())
    return checksum.hexdigest()[:32]


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """Return the tensors with "PREFIX." in front of their names."""
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """Return the tensors whose names start with "PREFIX.", without that prefix."""
    return {name[len(prefix) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}.")}
