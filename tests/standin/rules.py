"""Where CUDA differs from a CPU: what it refuses, what makes the host wait, and what it sums in no fixed order."""

from functools import cache
from importlib.resources import files

import torch
import yaml
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
#: Besides element-wise operations, these take a CPU tensor without dimensions as a number.
TAKES_SCALARS = {aten.masked_fill, aten.masked_fill_, aten.fill_, aten.floor_divide, aten.rsub}
PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.addmm_, aten.baddbmm, aten.mv, aten.dot, aten.addmv}
ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
#: These factor a matrix, and then read its error code on the host.
CHECKS_ERRORS = {aten._linalg_check_errors, aten._linalg_eigh}
SCATTERED_SUMS = {aten.index_add, aten.index_add_, aten.scatter_add, aten.scatter_add_}


def tensors_of(args, kwargs):
    return [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]


@cache
def _cpu_only():
    """The operations for which torch's own list names a CPU kernel, and none that CUDA could use."""
    listed = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text()
    names = set()
    for entry in yaml.load(listed, yaml.CSafeLoader):
        backends = " ".join(entry.get("dispatch", ()))
        is_shared = "CUDA" in backends or "Composite" in backends or "structured_delegate" in entry
        if "CPU" in backends.replace(",", "").split() and not is_shared:
            names.add("aten::" + entry["func"].partition("(")[0])
    return names


def _on_wrong_device(operation, args, kwargs):
    tensors = tensors_of(args, kwargs)
    on_host = [tensor for tensor in tensors if tensor.is_cpu]
    kind = operation.overloadpacket
    if len(on_host) == len(tensors) or kind is aten.copy_:
        return []
    if kind in INDEXING and args[0].is_cuda:  # the indices may be anywhere
        return [values for values in args[2:3] if values.is_cpu and values.dim()]
    if kind in TAKES_SCALARS or (torch.Tag.pointwise in operation.tags and kind is not aten.clamp):
        written = args[0] if operation._schema.is_mutable else None
        return [tensor for tensor in on_host if tensor.dim() or tensor is written]
    return on_host


def check(operation, args, kwargs):
    if wrong := _on_wrong_device(operation, args, kwargs):
        raise RuntimeError(f"{operation}: expected all tensors on cuda:0, but one of {list(wrong[0].shape)} is on cpu")
    if operation.name() in _cpu_only():
        raise RuntimeError(f"{operation}: has no kernel for cuda")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{operation}: expected a generator for cuda, but found one for cpu")
    if operation.overloadpacket in PRODUCTS and not args[0].is_floating_point():
        raise RuntimeError(f"{operation}: not implemented for {args[0].dtype} on cuda")


def needs_values(operation, args, kwargs):
    """Whether the host must see values on the GPU before it can go on, as for a result whose shape depends on them."""
    kind = operation.overloadpacket
    if kind in INDEXING:
        fills_mask = kind is not aten.index and args[2].is_cpu
        return any(index.is_cpu or (index.dtype == torch.bool and not fills_mask) for index in tensors_of(args[1], {}))
    depends = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
    return kind in CHECKS_ERRORS or (bool(depends) and kwargs.get("output_size") is None)


def is_free(operation):
    return operation.is_view or operation.overloadpacket in {*ALLOCATIONS, aten._unsafe_view, aten._local_scalar_dense}


def sums_unordered(operation, args):
    """`args` are on the CPU. Atomic additions of floats to one place round differently from run to run."""
    if operation.overloadpacket not in SCATTERED_SUMS or torch.are_deterministic_algorithms_enabled():
        return False
    return args[0].is_floating_point() and len(args[2].unique()) < args[2].numel()
