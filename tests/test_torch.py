"""`prefetch.torch`'s Loaders. Each test runs on the CPU, and on a GPU where there is one."""

from contextlib import closing

import numpy as np
import pytest

import prefetch
from prefetch import ConfigError, SampleError
from prefetch.config.loading import load_config
from prefetch.ipc.protocol import ShardRequest
from prefetch.trainer.feed import open_feed
from tests.kit import AUGMENTED, config, epoch, fingerprint, python_source, take, undisturbed

torch = pytest.importorskip("torch")
pytest.importorskip("prefetch.torch")

from prefetch.torch import Loader, SplitLoader  # noqa: E402
from prefetch.torch.device_stage import _side_stream  # noqa: E402
from prefetch.torch.pins import Pins  # noqa: E402

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


@on_each_device
def test_tensors_hold_the_arrays_values_and_resume_from_the_batches_consumed(shapes, device):
    settings = config(shapes | {"targets": ["masks"]}, workers=2, **AUGMENTED)
    expected = undisturbed(settings, 30)
    with Loader(settings, device=device) as loader:
        batches = list(loader.steps(20))
        with Loader(settings, device=device) as resumed:
            resumed.load_state_dict(loader.state_dict())
            assert list(map(fingerprint, batches)) + take(resumed, 10) == expected
    assert {batches[0].images.device.type, batches[0].targets[0]["masks"].device.type} == {device}


def test_on_the_cpu_the_tensor_is_the_shared_memory(photos):
    with Loader(config(photos, workers=1)) as loader:
        address = next(iter(loader)).images.data_ptr()
        with open("/proc/self/maps") as maps:
            spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps if "prefetchd" in line]
    assert any(start <= address < stop for start, stop in spans)


@on_each_device
@pytest.mark.parametrize("layout", ["CHW", "HWC"])
def test_normalising_on_the_device_gives_what_the_workers_would(photos, device, layout):
    expected = epoch(config(photos, output={"normalize": "imagenet", "layout": layout}))
    with Loader(
        config(photos, output={"dtype": "uint8", "layout": layout}), device=device, normalize="imagenet"
    ) as ours:
        for batch, reference in zip(ours, expected, strict=True):
            np.testing.assert_allclose(batch.images.cpu(), reference.images, atol=1e-5)
    with pytest.raises(ConfigError, match="uint8"):
        Loader(config(photos), normalize="imagenet")


@on_each_device
def test_a_split_loader_puts_each_shard_on_its_device(photos, device):
    devices = [torch.device(device, n % torch.cuda.device_count() if device == "cuda" else None) for n in range(2)]
    settings = config(photos, workers=1)
    with SplitLoader(settings, devices=devices) as loader, prefetch.SplitLoader(settings, gpus=2) as reference:
        steps = list(loader)
        assert fingerprint(steps) == fingerprint(list(reference))
    assert [batch.images.device for batch in steps[0]] == devices


def test_an_error_comes_at_its_own_step_although_copies_start_early(tmp_path):
    with Loader(config(python_source("Faulty", fault="bug", marks=str(tmp_path)), workers=1)) as loader:
        assert [indices.tolist()[-1] for _, indices in loader.steps(3)] == [3, 7, 11]
        with pytest.raises(SampleError, match="a bug of the user's"):
            next(loader.steps(1))


@needs_gpu
def test_a_slot_is_not_refilled_while_a_busy_gpu_still_copies_from_it(photos):
    settings = config(photos, workers=2, order={"type": "shuffle"}, transforms=[{"type": "resize", "size": 1024}])
    with Loader(settings, device="cuda") as loader:
        kept = []
        for batch in loader.steps(40):
            with torch.cuda.stream(_side_stream(batch.images.device)[0]):
                torch.cuda._sleep(50_000_000)
            kept.append(batch)
    assert list(map(fingerprint, kept)) == undisturbed(settings, 40)


class Runtime:
    """Keeps CUDA's rules for registering memory."""

    def __init__(self):
        self.pinned, self.calls = {}, 0

    def cudaHostRegister(self, address, size, flags):
        assert all(address + size <= start or start + length <= address for start, length in self.pinned.items())
        self.pinned[address] = size
        self.calls += 1
        return 0

    def cudaHostUnregister(self, address):
        del self.pinned[address]
        return 0


def test_each_slot_is_pinned_once_and_again_when_it_grows(photos):
    runtime = Runtime()
    pins = Pins(runtime, wait_for_copies=lambda: None)
    with closing(open_feed(load_config(config(photos, workers=1, **AUGMENTED)), None)) as feed:
        for shard in feed.shards(ShardRequest(lap, step) for lap in range(40) for step in range(5)):
            pins.cover(shard.lease)
            images = shard.value.images
            spans = runtime.pinned.items()
            assert any(start <= images.ctypes.data <= start + size - images.nbytes for start, size in spans)
    pins.close()
    assert runtime.calls < 50 and not runtime.pinned
