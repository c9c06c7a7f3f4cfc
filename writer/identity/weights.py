"""The fingerprint behind `model=`: a short digest of each of a model's tensors.

A tensor's bytes are read as 32-bit words and cut into rows. Each word is multiplied by a fixed odd
number for its column, and each row is summed modulo 2**64, on the tensor's own device. Integer sums
are the same in any order and on any hardware. Only they go to the host, which hashes them.
"""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Container, Iterator
from typing import TYPE_CHECKING, Any

from writer.errors import InputError
from writer.libraries.private import Need

if TYPE_CHECKING:
    from torch import Tensor

_ROW_WORDS = 4096
_ROW_BYTES = 4 * _ROW_WORDS
# A block bounds the extra memory. A CPU's fits its cache, and a GPU's is worth starting a kernel.
_CPU_BLOCK_ROWS, _GPU_BLOCK_ROWS = 32, 1024

# The names under which DDP, torch.compile, FSDP, checkpointing and Fabric hold what they wrap.
_WRAPPED = {
    "module",
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "_forward_module",
}
_BUFFERS = Need("torch", "model=", "leave it out")


def weights_of(model: Any) -> dict[str, Tensor]:
    """The parameters and saved buffers of a module, or of a list of them, by name.

    Wrapping a module does not change the names. A tensor is left out if it is sharded, or has no
    plain bits, so the result may be empty. Raises `InputError` if `model` is anything else.
    """
    weights: dict[str, Tensor] = {}
    for name, tensor, is_readable in _tensors_of(model):
        if is_readable:
            while name in weights:  # such as `weight` beside `module.weight`
                name += "'"
            weights[name] = tensor
    return weights


def is_whole(model: Any) -> bool:
    """Whether `weights_of` leaves nothing out."""
    return all(is_readable for _, _, is_readable in _tensors_of(model))


def can_be_told_apart(model: Any) -> bool:
    """Whether a fingerprint would differ between checkpoints. A sharded model's buffers may not."""
    if not (weights := weights_of(model)):
        return False
    parameter = sys.modules["torch"].nn.Parameter
    return any(isinstance(one, parameter) for one in weights.values()) or is_whole(model)


class Fingerprint:
    """The weights of `model` as they are now, or `only` those named. It waits for no GPU."""

    def __init__(self, model: Any, only: Container[str] | None = None) -> None:
        weights = {k: one for k, one in weights_of(model).items() if only is None or k in only}
        self._kinds = {name: f"{one.dtype} {list(one.shape)}" for name, one in weights.items()}
        self._sums = [
            _RowSums(device, {name: one for name, one in weights.items() if one.device == device})
            for device in {one.device for one in weights.values()}
        ]

    def read(self) -> dict[str, str]:
        """Waits for the devices, and returns a digest of each tensor's dtype, shape and bits."""
        sums = {name: data for on_device in self._sums for name, data in on_device.read()}
        return {
            name: hashlib.sha256(kind.encode() + sums[name]).hexdigest()[:16]
            for name, kind in self._kinds.items()
        }


def _tensors_of(model: Any) -> Iterator[tuple[str, Tensor, bool]]:
    """Yields each tensor once, with its name and whether all its bits are on this rank.

    It does not call `state_dict()`, which is a collective under FSDP 1.
    """
    torch = sys.modules.get("torch")  # nobody holds a module before torch is imported
    models = model if isinstance(model, list | tuple) else [model]
    seen: set[int] = set()
    for position, one in enumerate(models):
        if torch is None or not isinstance(one, torch.nn.Module):
            raise InputError(
                "model= must be a torch.nn.Module, or a list of them, but holds a "
                f"{type(one).__name__}. Pass the module that the loop calls, or leave model= out."
            )
        # FSDP may leave a module gathered after a forward pass, so its tensors alone do not tell.
        sharded = {
            id(inner) for part in filter(_is_fsdp, one.modules()) for inner in part.modules()
        }
        for path, module in one.named_modules(prefix=str(position) if len(models) > 1 else ""):
            if isinstance(module, torch.optim.swa_utils.AveragedModel):
                seen.add(id(module.n_averaged))  # a count of updates, which no output depends on
            prefix = "".join(
                f"{part}." for part in path.split(".") if part and part not in _WRAPPED
            )
            unsaved = _BUFFERS.get(module, "_non_persistent_buffers_set")
            for tensors, is_sharded in (
                (module.named_parameters(recurse=False), id(module) in sharded),
                (module.named_buffers(recurse=False), False),
            ):
                for name, tensor in tensors:
                    if name not in unsaved and id(tensor) not in seen:
                        seen.add(id(tensor))
                        yield prefix + name, tensor, not is_sharded and _has_plain_bits(tensor)


def _is_fsdp(module: Any) -> bool:
    names = ("FullyShardedDataParallel", "FSDPModule")  # their modules differ between releases
    return any(kind.__name__.endswith(names) for kind in type(module).__mro__)


def _has_plain_bits(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    return not (
        torch.nn.parameter.is_lazy(tensor)
        or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__  # as a DTensor
        or tensor.layout != torch.strided
        or tensor.is_meta
        or tensor.is_quantized
        or tensor.is_nested
        or hasattr(tensor, "ds_id")  # ZeRO-3
        or hasattr(tensor, "_fsdp_flattened")  # FSDP 1, if only an inner module was given
    )


class _RowSums:
    """The sums of the rows of every tensor on one device."""

    def __init__(self, device: Any, tensors: dict[str, Tensor]) -> None:
        import torch

        self._rows = {name: -(-one.nbytes // _ROW_BYTES) for name, one in tensors.items()}
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        block_rows = _CPU_BLOCK_ROWS if device.type == "cpu" else _GPU_BLOCK_ROWS
        factors = _column_factors(device)
        scratch = factors.new_empty(min(block_rows, max(self._rows.values())), _ROW_WORDS)
        self._sums = factors.new_empty(sum(self._rows.values()))
        done = 0
        for tensor in tensors.values():
            for words in _blocks_of(tensor, block_rows * _ROW_BYTES):
                count = words.numel()
                rows = scratch[: -(-count // _ROW_WORDS)]
                flat = rows.view(-1)
                flat[:count].copy_(words)
                if count % _ROW_WORDS:
                    flat[count:].zero_()
                torch.sum(rows.mul_(factors), dim=1, out=self._sums[done : done + len(rows)])
                done += len(rows)

    def read(self) -> Iterator[tuple[str, bytes]]:
        if self._stream is not None:  # the caller may be on another stream by now
            self._stream.synchronize()
        sums, done = self._sums.cpu().numpy(), 0
        for name, rows in self._rows.items():
            yield name, sums[done : done + rows].tobytes()
            done += rows


def _column_factors(device: Any) -> Tensor:
    """SplitMix64's outputs from seed 0, made odd. Copying them to a GPU would wait for it."""
    import torch

    def mix(values: Tensor, shift: int) -> Tensor:
        return values ^ ((values >> shift) & ((1 << (64 - shift)) - 1))

    values = torch.arange(1, _ROW_WORDS + 1, dtype=torch.int64, device=device)
    values = mix(values * (0x9E3779B97F4A7C15 - 2**64), 30)
    values = mix(values * (0xBF58476D1CE4E5B9 - 2**64), 27)
    return mix(values * (0x94D049BB133111EB - 2**64), 31) | 1


def _blocks_of(tensor: Tensor, block_bytes: int) -> Iterator[Tensor]:
    """Yields the bytes of `tensor` in logical order as int32, with zeros to fill the last word."""
    import torch

    tensor = torch.Tensor.as_subclass(tensor, torch.Tensor).detach()
    total, step = tensor.numel(), block_bytes // tensor.element_size()
    # Flattening a tensor that is not contiguous copies it, so that is done a block at a time.
    tensor = tensor.view(-1) if tensor.is_contiguous() else tensor.squeeze()
    for start in range(0, total, step):
        stop, inner = min(start + step, total), total // len(tensor)
        block = tensor[start // inner : -(-stop // inner)].resolve_conj().resolve_neg().contiguous()
        offset = int(block.storage_offset()) + start % inner
        data = block.as_strided((stop - start,), (1,), offset).view(torch.uint8)
        if data.storage_offset() % 4 or data.numel() % 4:
            data = torch.cat([data, data.new_zeros(-data.numel() % 4)])
        yield data.view(torch.int32)
