"""The stand-in's tensors, and the one function through which every operation on them passes."""

import weakref

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.standin import rules, streams
from tests.standin.counters import caller, gpu

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
_sparse_csr_tensor = torch.sparse_csr_tensor


class GpuTensor(torch.Tensor):
    """Reports cuda:0. Its values are those of the CPU tensor `values_on_host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        self = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=CUDA, **layout)
        self.values_on_host = values
        storage = values.untyped_storage()
        if not hasattr(storage, "is_counted"):
            storage.is_counted = True
            gpu.hold(storage.nbytes())
            weakref.finalize(storage, gpu.hold, -storage.nbytes())
        return self

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return run(operation, args, kwargs or {})

    def __repr__(self):
        return f"GpuTensor({self.values_on_host})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy._is_param = getattr(self, "_is_param", False)
        return memo.setdefault(id(self), copy)

    def __reduce_ex__(self, protocol):
        raise RuntimeError(f"{caller()} pickles a tensor on the GPU, which a process without one could not load")

    def new_tensor(self, data, dtype=None):
        return torch.tensor(data, dtype=dtype or self.dtype).to(CUDA)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.detach().cpu().numpy()


class CsrMatrix:
    """A sparse matrix on the GPU, which can only be multiplied by a dense one."""

    def __init__(self, arrays, shape):
        self._matrix = _sparse_csr_tensor(*(array.values_on_host for array in arrays), shape)

    def __matmul__(self, table):
        gpu.operations["csr product"] += 1
        return GpuTensor(self._matrix @ table.values_on_host)


def sparse_csr_tensor(ptr, col, values, size, **options):
    return CsrMatrix((ptr, col, values), size) if ptr.is_cuda else _sparse_csr_tensor(ptr, col, values, size, **options)


def pinned(tensor):
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)  # fails if expanded
    copy.is_page_locked = True
    return copy


def _note_transfer(source, to_gpu, non_blocking):
    """Only a copy from pinned memory to the GPU leaves the host free."""
    if to_gpu:
        gpu.bytes_from_host += source.nbytes
    else:
        gpu.bytes_to_host[caller()] += source.nbytes
    if to_gpu and non_blocking and hasattr(source, "is_page_locked") and not streams.current().graph:
        gpu.copy_streams.add(streams.current())
    else:
        streams.wait("a copy")


def _count(operation, args, kwargs, to_gpu):
    if operation is aten._to_copy.default and args[0].is_cuda != to_gpu:
        _note_transfer(args[0], to_gpu, kwargs.get("non_blocking"))
    elif operation is aten.copy_.default and args[0].is_cuda != args[1].is_cuda:
        _note_transfer(args[1], args[0].is_cuda, args[2:] and args[2])
    elif rules.needs_values(operation, args, kwargs):
        streams.wait(operation.overloadpacket.__name__)
    if not rules.is_free(operation):
        gpu.operations[operation.overloadpacket.__name__] += 1


def _written(operation, args, kwargs):
    """The arguments that the operation changes in place."""
    names = (argument.name for argument in operation._schema.arguments)
    given = dict(zip(names, args, strict=False)) | kwargs
    changed = [one.name for one in operation._schema.arguments if one.alias_info and one.alias_info.is_write]
    return rules.tensors_of([given.get(name) for name in changed], {})


def _compute(operation, args, kwargs):
    """On CPU tensors. Keeps the current stream's books, and records the call if a graph is being captured."""
    if torch.Tag.inplace_view in operation.tags:  # on an alias, because a graph may hold the tensor in its old shape
        return operation(args[0].detach(), *args[1:], **kwargs)
    if operation.is_view:
        return operation(*args, **kwargs)
    for tensor in rules.tensors_of(args, kwargs):
        streams.check_read(tensor.untyped_storage())
    if rules.sums_unordered(operation, args):
        gpu.unordered_sums[caller()] += 1
    written = _written(operation, args, kwargs)
    graph = streams.current().graph
    if graph:
        statistics = args[3:5] if operation is aten.native_batch_norm.default else ()  # its schema does not tell
        graph.overwritten += [(tensor, tensor.clone()) for tensor in rules.tensors_of([written, statistics], {})]
    result = operation(*args, **kwargs)
    is_alias = bool(written) or operation is aten._unsafe_view.default
    new = [] if is_alias else [leaf if isinstance(leaf, torch.Tensor) else None for leaf in tree_leaves(result)]
    if graph:
        graph.calls.append((operation, args, kwargs, new))
    for tensor in rules.tensors_of([written, new], {}):
        streams.note_write(tensor.untyped_storage())
    return result


def run(operation, args, kwargs):
    rules.check(operation, args, kwargs)
    to_gpu = kwargs["device"].type == "cuda" if kwargs.get("device") else True
    host_args, host_kwargs = tree_map_only(GpuTensor, lambda tensor: tensor.values_on_host, (args, kwargs))
    if to_gpu and "device" in kwargs:
        host_kwargs["device"] = torch.device("cpu")
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        result = _compute(operation, host_args, host_kwargs)
    _count(operation, args, kwargs, to_gpu)
    if torch.Tag.inplace_view in operation.tags:
        args[0].values_on_host = result
        return return_and_correct_aliasing(operation, args, kwargs, GpuTensor(result))
    written = _written(operation, args, kwargs)
    if len(written) == 1 and isinstance(result, torch.Tensor) and operation._schema.returns[0].alias_info:
        return written[0]
    return tree_map_only(torch.Tensor, GpuTensor, result) if to_gpu else result
