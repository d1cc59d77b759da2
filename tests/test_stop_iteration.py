"""A StopIteration from the user's code is an error like any other, and never the end of a batch or an epoch."""

import numpy as np
import pytest

from prefetch import Sample, SampleError, sources
from tests.kit import config, epoch, noise, npz


class Stopping:
    def __init__(self, gives_samples=False, stops_at=5):
        self.gives_samples, self.stops_at = gives_samples, stops_at

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index == self.stops_at:
            raise StopIteration
        return Sample(np.zeros((4, 4, 3), np.uint8)) if self.gives_samples else index


def stopping_transform(image, target):
    if target["index"] == 5:
        raise StopIteration
    return image, target


def stopping_collate(samples):
    if 5 in samples:
        raise StopIteration
    return samples


@pytest.mark.parametrize(("gives_samples", "workers"), [(False, 0), (True, 0), (False, 1)])
def test_a_dataset_that_raises_it_is_named(gives_samples, workers):
    with pytest.raises(SampleError, match=r"\[5\]: StopIteration"):
        epoch(config(Stopping(gives_samples), workers=workers))


@pytest.mark.parametrize("later", [[], [{"type": "materialize"}]], ids=str)
def test_a_transform_that_raises_it_is_an_error(tmp_path, later):
    source, cache = npz(tmp_path, noise(12, 6, 6, 3)), {"cache": {"path": str(tmp_path / "cache")}} if later else {}
    with pytest.raises(SampleError, match="StopIteration"):
        epoch(config(source, transforms=[stopping_transform, *later], **cache))


def test_a_collate_function_that_raises_it_is_an_error():
    with pytest.raises(SampleError, match="StopIteration"):
        epoch(config(sources.Python(Stopping(stops_at=None), collate=stopping_collate)))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("in_collate", [False, True])
def test_the_dataloader_raises_a_sample_error_and_goes_on(workers, in_collate):
    loader_class = pytest.importorskip("prefetch.torch").DataLoader
    dataset, collate = (range(12), stopping_collate) if in_collate else (Stopping(), list)
    batches = iter(loader_class(dataset, 4, num_workers=workers, collate_fn=collate))
    assert next(batches) == [0, 1, 2, 3]
    with pytest.raises(SampleError, match="StopIteration"):
        next(batches)
    assert list(batches) == [[8, 9, 10, 11]]
