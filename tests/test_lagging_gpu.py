"""Every path to a GPU, on a fake one that lags behind the trainer. `tests/fake_cuda.py` says what it models."""

import ast
import inspect
import textwrap
import threading
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

import prefetch
from tests.kit import ROOT, config, fingerprint, take, wait_for

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")
v2 = pytest.importorskip("torchvision.transforms.v2")

from prefetch.torch import DataLoader, Loader, SplitLoader, convert  # noqa: E402
from prefetch.torch.batch import Batch, with_tensors  # noqa: E402
from prefetch.torch.device_stage import DeviceStage  # noqa: E402
from prefetch.torch.offload import decoding, painting  # noqa: E402
from prefetch.torch.pins import Pins  # noqa: E402
from tests.fake_cuda import FakeGpus  # noqa: E402

pytestmark = pytest.mark.slow

STEPS = 24
LEVELS = [None, "normalize", "resize", "decode"]
STREAM = {
    "order": {"type": "shuffle"},
    "tail": "drop",
    "transforms": [{"type": "random_resized_crop", "size": 72}, {"type": "flip"}],
    "output": {"normalize": "imagenet"},
}


@pytest.fixture
def gpus(monkeypatch, request):
    """The seed of its lags is the test's name."""
    with closing(FakeGpus(monkeypatch, seed=request.node.name)) as fake:
        yield fake


def trained(gpus, batches):
    """What a model would have seen. It queues a read of each batch, lets go of the batch, and never waits."""

    def read(batch):
        if isinstance(batch, list) and isinstance(batch[0], Batch):
            return list(map(read, batch))
        return Batch.of(batch, torch.clone) if isinstance(batch, Batch) else with_tensors(batch, torch.clone)

    seen = []
    for copy in map(read, batches):
        seen.append(copy)
        gpus.step()
    return seen


def is_right(gpus, photos, offload=None, steps=STEPS, **options):
    with Loader(config(photos, workers=1, **STREAM), device="cuda", offload=offload, **options) as loader:
        seen = trained(gpus, loader.steps(steps))
    assert seen[0].images.is_cuda and seen[0].labels.is_cuda and not gpus.registered
    expected = take(Loader(config(photos, **STREAM), offload=offload), steps)
    return list(map(fingerprint, seen)) == expected and not gpus.faults


@pytest.mark.parametrize("offload", LEVELS)
def test_a_loader_gives_a_lagging_gpu_the_right_bytes(gpus, photos, offload):
    assert is_right(gpus, photos, offload) and gpus.registrations


def test_so_it_does_without_pinning(gpus, photos):
    assert is_right(gpus, photos, pin_memory=False) and not gpus.registrations


def test_so_it_does_with_plain_operations(gpus, photos, monkeypatch):
    monkeypatch.setattr(painting, "has_kernel", lambda device_type: False)
    assert is_right(gpus, photos, "decode", steps=8)


@pytest.mark.parametrize("offload", [None, "decode"])
@pytest.mark.parametrize("indices", [(0, 1), (1, 1)])
def test_a_split_loader_serves_gpus_that_lag_differently(gpus, shapes, offload, indices):
    source, devices = shapes | {"targets": ["masks"]}, [torch.device("cuda", index) for index in indices]
    with SplitLoader(config(source, workers=1, **STREAM), devices=devices, offload=offload) as loader:
        seen = trained(gpus, loader.steps(12))
    expected = list(SplitLoader(config(source, **STREAM), devices=["cpu"] * 2, offload=offload).steps(12))
    assert [batch.images.device for batch in seen[0]] == devices
    assert fingerprint(seen) == fingerprint(expected) and not gpus.faults


def image_loader(photos, **options):
    chain = v2.Compose([v2.RandomResizedCrop(72), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    dataset = torchvision.datasets.ImageFolder(photos["path"], chain)
    return torch.utils.data.DataLoader(dataset, 4, True, num_workers=1, **options)


def epochs(loader, count):
    torch.manual_seed(0)
    for _ in range(count):
        yield from loader


@pytest.mark.parametrize(("offload", "is_persistent"), [(None, False), ("resize", True), ("decode", False)])
def test_convert_keeps_one_stream_over_its_epochs_and_unpins_in_time(gpus, photos, offload, is_persistent):
    loader = image_loader(photos, persistent_workers=is_persistent)
    seen = trained(gpus, epochs(convert(loader, device="cuda", offload=offload), 3))
    expected = list(epochs(convert(loader, device="cpu", offload=offload), 3))
    assert seen[0][0].is_cuda and fingerprint(seen) == fingerprint(expected)
    assert len(gpus.streams) == 2 + 1  # each GPU's default, and ours
    assert gpus.registrations and not gpus.registered and not gpus.faults


@dataclass
class NestedTensor:
    """As DETR's."""

    tensors: torch.Tensor

    def to(self, device, non_blocking=False):
        return NestedTensor(self.tensors.to(device, non_blocking=non_blocking))


class Annotated(dict):
    pass


def nested(numbers):
    images, annotated = torch.tensor(numbers, dtype=torch.float32)[:, None].repeat(1, 20_000), Annotated()
    annotated.tensors = images + 1
    return NestedTensor(images), annotated


def own_copies_are_right(gpus):
    loader = convert(torch.utils.data.DataLoader(range(80), 2, num_workers=1, collate_fn=nested), device="cuda")
    moved = ((one.to("cuda", True).tensors, other.tensors.to("cuda", non_blocking=True)) for one, other in loader)
    expected = [tuple(part.tensors for part in nested([first, first + 1])) for first in range(0, 80, 2)]
    return fingerprint(trained(gpus, moved)) == fingerprint(expected) and not gpus.faults


def test_tensors_that_the_script_moves_itself_are_not_refilled_during_the_copy(gpus):
    assert own_copies_are_right(gpus) and gpus.registrations


def test_the_pinning_thread_uses_one_core_and_the_trainers_gpu(gpus):
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.cuda.set_device(1)
    rows = torch.arange(800_000.0).view(40, -1)
    loader = DataLoader(rows, 2, num_workers=1, pin_memory=True)
    seen = trained(gpus, (batch.to("cuda", non_blocking=True) for batch in loader))
    counts = [torch.get_num_threads()]
    later = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
    later.start()
    later.join()
    torch.set_num_threads(before)
    ((thread, device, cores),) = gpus.pinning_threads
    assert torch.equal(torch.cat(seen).cpu(), rows) and counts == [2, 2]
    assert (device, cores) == (1, 1) and thread is not threading.current_thread()


def test_the_gpu_is_chosen_at_the_first_batch(gpus, photos):
    loader, converted = Loader(config(photos), device="cuda"), convert(DataLoader(range(4)), device="cuda")
    torch.cuda.set_device(1)  # as Lightning does, after the loaders are made
    assert next(iter(loader)).images.device.index == next(iter(converted)).device.index == 1
    assert {stream.index for stream in gpus.streams if stream.queued} == {1}


def test_memory_that_cannot_be_pinned_is_copied_plainly(gpus, photos):
    gpus.refuses_to_register = True
    with pytest.warns(UserWarning, match="cannot be pinned") as caught:
        assert is_right(gpus, photos, "resize", steps=8)
    assert len(caught) == 1


def closes_safely_during_a_copy(gpus, photos):
    with Loader(config(photos, workers=1, **STREAM), device="cuda") as loader:
        batch = next(iter(loader))
    return [fingerprint(batch)] == take(Loader(config(photos, **STREAM)), 1) and not gpus.faults


def test_a_loader_may_be_closed_during_a_copy(gpus, photos):
    assert closes_safely_during_a_copy(gpus, photos)


def test_slots_are_unpinned_before_they_are_unmapped_even_if_their_feed_has_gone(gpus, photos):
    loader = Loader(config(photos, workers=1, **STREAM), device="cuda")
    trained(gpus, loader.steps(6))
    loader._ahead = None
    loader._feed.session.arena.close()  # as when a daemon has died
    assert gpus.registered
    loader.close()
    assert not gpus.registered and not gpus.faults


def test_a_graph_can_be_captured_while_our_thread_works(gpus, photos, monkeypatch):
    start, is_capturing, ended = DeviceStage._start, threading.Event(), []

    def late(stage, shard):
        if ended:
            assert is_capturing.wait(30)
        try:
            return start(stage, shard)
        finally:
            ended.append(shard.samples)

    monkeypatch.setattr(DeviceStage, "_start", late)
    with Loader(config(photos, workers=1, **STREAM), device="cuda", offload="decode") as loader:
        batches = loader.steps(2)
        first = next(batches)
        with gpus.capturing():
            is_capturing.set()
            wait_for(lambda: len(ended) == 2)
        seen = [fingerprint(first), fingerprint(next(batches))]
    assert seen == take(Loader(config(photos, **STREAM), offload="decode"), 2)


def test_decoded_jpegs_take_bounded_memory_and_give_the_same_pixels(gpus, photos, monkeypatch):
    def peak_and_batch():
        gpus.peak = before = gpus.in_use
        mixing = [{"type": "resize", "size": 66}, {"type": "mixup"}]
        stream = config(photos, 20, transforms=mixing, tail="drop", output={"dtype": "uint8"})
        with Loader(stream, device="cuda", offload="decode") as loader:
            batch = next(iter(loader))
        return gpus.peak - before, fingerprint(batch)

    unbounded, expected = peak_and_batch()
    monkeypatch.setattr(painting, "MOST_DECODED", 100_000)  # bytes, or about two photos
    bounded, batch = peak_and_batch()
    assert batch == expected and bounded < 0.65 * unbounded


def test_a_kernel_that_cannot_be_built_gives_way_to_plain_operations(gpus, photos, monkeypatch):
    def without_headers(*arguments):
        raise RuntimeError("fatal error: Python.h: No such file or directory")

    monkeypatch.setattr(painting, "_kernel", lambda: without_headers)
    with pytest.warns(prefetch.DataWarning, match=r'Python\.h.*offload="decode" takes over, with slower') as caught:
        assert is_right(gpus, photos, "decode", steps=4)
    assert len(caught) == 1


def test_a_wrong_kernel_is_found_behind_a_decoder(gpus, photos, monkeypatch):
    def too_bright(*arguments):
        gpus._paint(*arguments)
        arguments[-1].add_(0.2)

    monkeypatch.setattr(painting, "_kernel", lambda: too_bright)
    with (
        pytest.warns(prefetch.DataWarning, match='differed.*offload="resize" takes over, with slower') as caught,
        Loader(config(photos, workers=1, **STREAM), device="cuda", offload="decode") as loader,
    ):
        assert take(loader, 4) == take(Loader(config(photos, **STREAM), offload="resize"), 4)
    assert len(caught) == 1 and not gpus.faults


# Each safeguard: its function, its line, and a run that goes wrong without that line.
SAFEGUARDS = {
    "the trainer's wait": (DeviceStage._handed_over, "started.done.wait(stream)", is_right),
    "record_stream": (DeviceStage._handed_over, "tensor.record_stream(stream)", is_right),
    "the event": (DeviceStage._on_the_side_stream.__wrapped__, "done.record(stream)", is_right),
    "the lease": (DeviceStage._on_the_side_stream.__wrapped__, "self._copies.append((done, lease))", is_right),
    "the wait that ends a lease": (DeviceStage._wait_for_copies, "self._copies[0][0].synchronize()", is_right),
    "the wait before unpinning": (Pins._unpin, "self._wait_for_copies()", closes_safely_during_a_copy),
    "the wait before decoding": (
        decoding.decoded,
        "torch.cuda.current_stream(device).synchronize()",
        lambda gpus, photos: is_right(gpus, photos, "decode"),
    ),
    "leaving the slot": (
        DeviceStage._start,
        "value = deepcopy(value, {id(tensor): tensor for tensor in sent})",
        lambda gpus, photos: own_copies_are_right(gpus),
    ),
}


@pytest.mark.parametrize("name", SAFEGUARDS)
def test_without_any_one_safeguard_a_run_goes_wrong(gpus, photos, monkeypatch, name):
    function, line, run = SAFEGUARDS[name]
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(line) == 1
    exec(source.replace(line, "pass"), dict(function.__globals__), defined := {})
    monkeypatch.setattr(function, "__code__", inspect.unwrap(defined[function.__name__]).__code__)
    assert not run(gpus, photos)


def test_that_table_has_every_wait_and_record():
    calls = {
        ast.unparse(node)
        for file in Path(ROOT, "prefetch/torch").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Call)
        and getattr(node.func, "attr", "") in ("synchronize", "wait", "wait_stream", "record", "record_stream")
    }
    assert calls - {line for _, line, _ in SAFEGUARDS.values()} == {"fork.wait()"}  # which waits for a process
