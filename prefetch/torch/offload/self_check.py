"""Compares the device's images with the workers' own, and chooses a safer way to finish them when the device fails.

A loader's first batch is compared, and the first after each step down, and a rare later one.
"""

import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec
import torch
from torch.nn.functional import avg_pool2d

from prefetch.errors import DataWarning
from prefetch.ipc.protocol import ShardRequest
from prefetch.shard.unfinished import Offload, Unfinished
from prefetch.torch.offload.painting import DeviceFaultError, Finish, Painter

CHECK_EVERY = 1000  # batches

_BLOCK = 8  # pixels along each side. Filters and decoders differ in fine detail, which a block's mean hides.


class Difference(NamedTuple):
    """Between the means of two images' blocks, in grey levels."""

    mean: float
    largest: float


_LIMITS: dict[Offload, Difference] = {
    "normalize": Difference(1, 4),
    "resize": Difference(2, 32),
    "decode": Difference(4, 48),
}


class SelfCheck:
    """How one loader's batches are finished. It lasts for all epochs, and only ever becomes more careful."""

    def __init__(self, level: Offload | None) -> None:
        self.level = level
        self._may_use_kernel = True
        self._uses_reference = False  # the last resort, in which the device only gets a copy of the workers' images
        self._has_passed = False
        self._requests = 0
        self._faults: list[str] = []  # that have not been reported yet

    def requests(self, requests: Iterable[ShardRequest]) -> Iterator[ShardRequest]:
        """The same requests at the level in force. Those that are to be compared ask for the workers' images too."""
        for number, request in enumerate(requests):
            self._requests += 1
            is_due = (number == 0 and not self._has_passed) or self._requests % CHECK_EVERY == 0
            changes = {"offload": self.level, "is_checked": is_due or self._uses_reference}
            yield msgspec.structs.replace(request, **changes) if self.level else request

    def finished(self, stacks: list[Unfinished], device: torch.device, finish: Finish) -> list[torch.Tensor]:
        """One shard's images. Raises DeviceFaultError if the device fails, or disagrees with the workers."""
        if self._uses_reference:
            return [_from_reference(images, finish, slice(None)) for images in stacks]
        if not all(images.has_layers for images in stacks):
            return [_from_reference(images, finish, slice(None), device) for images in stacks]
        painters: dict[int, Painter] = {}
        results = []
        for images in stacks:
            if id(images.tiles) not in painters:
                painters[id(images.tiles)] = Painter(images.tiles, device, finish, self._may_use_kernel)
            painter = painters[id(images.tiles)]
            results.append(painter.painted(images))
            if images.reference is not None and (problem := self._disagreement(results[-1], images, finish)):
                raise DeviceFaultError("decoder" if images.tiles.ends else painter.method, problem)
        self._has_passed |= any(images.reference is not None and len(images.reference) > 0 for images in stacks)
        return results

    def _disagreement(self, painted: torch.Tensor, images: Unfinished, finish: Finish) -> str | None:
        assert self.level
        limit, deviation = _LIMITS[self.level], torch.tensor(finish.normalization_of(images)[1], device="cpu")
        for row in range(len(painted)):  # one by one, so that the host never holds a second batch
            rows = slice(row, row + 1)
            apart = painted[rows].cpu().float() - _from_reference(images, finish, rows).float()
            planes = apart if images.layout == "CHW" else apart.permute(0, 3, 1, 2)
            blocks = avg_pool2d(planes, _BLOCK, ceil_mode=True, divisor_override=_BLOCK**2).abs()
            blocks *= 255 * deviation.abs()[:, None, None]
            found = Difference(float(blocks.mean()), float(blocks.max()))
            if not (found.mean <= limit.mean and found.largest <= limit.largest):  # so that NaN fails too
                return (
                    f"an image differed from the workers' by {found.mean:.1f} grey levels on average, "
                    f"and by {found.largest:.0f} at most"
                )
        return None

    def step_down(self, fault: DeviceFaultError) -> None:
        self._faults.append(f'with offload="{self.level}", {fault}')
        self._has_passed = False
        if fault.culprit == "kernel":
            self._may_use_kernel = False
        elif self.level == "normalize":
            self._uses_reference = True
        else:
            self.level = "resize" if self.level == "decode" else "normalize"

    def note_delivery(self) -> None:
        """A batch is about to reach the trainer. One warning tells of all the steps down that it took."""
        faults, self._faults = self._faults, []
        if not faults:
            return
        remedy = f'offload="{self.level}" takes over'
        if self._uses_reference:
            remedy = "The workers finish the images"
        elif not self._may_use_kernel:
            remedy += ", with slower operations in place of the Triton kernel (which needs gcc and Python's headers)"
        text = f"The device could not finish a batch: {'; '.join(faults)}. {remedy}, from that batch on."
        warnings.warn(text, DataWarning, stacklevel=1)


def _from_reference(
    images: Unfinished, finish: Finish, rows: slice, device: torch.device | str = "cpu"
) -> torch.Tensor:
    """The workers' images in the form that the trainer has asked for."""
    assert images.reference is not None and images.sizes is not None
    result = torch.from_numpy(images.reference[rows]).to(device, non_blocking=True)
    if finish.normalization:  # then they are uint8
        mean, deviation = (torch.tensor(values, device=device)[:, None, None] for values in finish.normalization)
        result = result.float()
        planes = result if images.layout == "CHW" else result.permute(0, 3, 1, 2)
        planes.div_(255).sub_(mean).div_(deviation)
        for image, (width, height) in zip(planes, images.sizes[rows].tolist(), strict=True):
            image[:, height:], image[:, :, width:] = 0, 0
    return result.to(finish.dtype_of(images)).contiguous(memory_format=finish.memory_format_of(images))
