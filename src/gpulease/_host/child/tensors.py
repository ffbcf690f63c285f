"""Pickling a dense PyTorch tensor as its bytes. Loading it needs nothing but PyTorch.

PyTorch's own pickle copies each tensor twice, cannot load fp8, and unties the tied weights of a state dict.
"""

import ctypes
import functools
import operator
import pickle
from collections.abc import Callable
from typing import Any


class Unpickled:
    """Unpickles as `function(*arguments)`, once however often it occurs."""

    def __init__(self, function: Callable[..., Any], *arguments: object) -> None:
        self._parts = function, arguments

    def __reduce__(self) -> Any:
        return self._parts


class TensorReducer:
    """Use one for each pickle."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._seen: dict[object, tuple[Any, Unpickled]] = {}  # The tensor is kept, so that its address stays its own.

    def suits(self, value: Any, *, to_host: bool) -> bool:
        return (
            type(value) is self._torch.Tensor
            and (value.device.type == "cpu" or (to_host and value.device.type != "meta"))
            and value.layout == self._torch.strided
            and not (value.is_quantized or value.is_nested or vars(value))
        )

    def reduce(self, tensor: Any) -> Any:
        flags = tensor.is_conj(), tensor.is_neg()
        place = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), flags
        if place not in self._seen:
            self._seen[place] = tensor, self._data(tensor)
        alias = Unpickled(operator.methodcaller("detach"), self._seen[place][1])
        return operator.methodcaller("requires_grad_", tensor.requires_grad), (alias,)

    def _data(self, tensor: Any) -> Unpickled:
        torch = self._torch
        if not tensor.numel():
            return Unpickled(functools.partial(torch.empty, dtype=tensor.dtype, device="cpu"), tuple(tensor.shape))
        host = tensor.detach().resolve_conj().resolve_neg().cpu()
        if torch.empty_like(host, device="meta").stride() != host.stride():  # It has gaps or repeats.
            host = host.contiguous()
        memory = (ctypes.c_ubyte * (host.numel() * host.element_size())).from_address(host.data_ptr())
        memory.owner = host
        flat = Unpickled(
            functools.partial(torch.frombuffer, dtype=host.dtype), pickle.PickleBuffer(memoryview(memory).cast("B"))
        )
        return Unpickled(operator.methodcaller("as_strided", tuple(host.shape), host.stride()), flat)
