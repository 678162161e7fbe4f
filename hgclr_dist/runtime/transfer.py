"""Copies between the host and a device that do not make the host wait."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from numpy.typing import NDArray
from torch import Tensor

from hgclr_dist.runtime.ragged import round_up

ALIGNMENT = 16  # In bytes. Triton compiles another kernel for a pointer with less alignment.


def to_device(values: NDArray[Any], device: torch.device) -> Tensor:
    """Copy one array to `device`."""
    tensor = torch.from_numpy(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class HostCopy:
    """A copy to the host that follows the work already launched, and does not wait for work launched later."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.to("cpu", non_blocking=True)
        self._event = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> Tensor:
        """Return the host tensor once the copy has finished."""
        if self._event:
            self._event.synchronize()
        return self._tensor


class ArraySpec(NamedTuple):
    """The location of an array in a buffer of bytes."""

    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def stop(self) -> int:
        """The offset after the array's last byte."""
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def get_view(self, buffer: Tensor) -> Tensor:
        """Return the array, without a copy."""
        return buffer[self.offset : self.stop].view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class PackedArrays:
    """Named tuples of arrays, stored in one buffer of bytes."""

    buffer: Tensor
    specs: tuple[tuple[type, tuple[ArraySpec, ...]], ...]
    """Each tuple's type, and the locations of its arrays."""

    @classmethod
    def from_records(cls, *records: tuple[Any, ...], pin_memory: bool) -> Self:
        """Pack named tuples of NumPy arrays. A pinned buffer is copied to a GPU without blocking the host."""
        specs = []
        sources: list[tuple[ArraySpec, Any]] = []
        size = 0
        for record in records:
            record_specs = []
            for tensor in map(torch.from_numpy, record):
                spec = ArraySpec(size, tensor.dtype, tuple(tensor.shape))
                record_specs.append(spec)
                size = round_up(spec.stop, ALIGNMENT)
            specs.append((type(record), tuple(record_specs)))
            sources += zip(record_specs, record, strict=True)
        buffer = torch.empty(size, dtype=torch.uint8, pin_memory=pin_memory)
        host_bytes = buffer.numpy()
        for spec, array in sources:
            host_bytes[spec.offset : spec.stop].view(array.dtype)[:] = array.ravel()
        return cls(buffer, tuple(specs))

    def to(self, device: torch.device) -> Self:
        """Return the same arrays on `device`."""
        return replace(self, buffer=self.buffer.to(device, non_blocking=True))

    def unpack(self) -> list[Any]:
        """Return the named tuples, with views of `buffer` in place of their arrays."""
        return [record_type(*(spec.get_view(self.buffer) for spec in specs)) for record_type, specs in self.specs]
