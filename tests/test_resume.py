import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from prefetch import ConfigError, Loader, SplitLoader, check_agreement
from tests.kit import AUGMENTED, config, fingerprint, picture, python_source, take, undisturbed, with_runtime


def state_after(settings, steps, **ranks):
    with Loader(settings, **ranks) as loader:
        take(loader, steps)
        return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("tail", ["drop", "short", "pad", "wrap"])
def test_resuming_at_every_step_gives_the_rest_of_the_unbroken_run(photos, tail):
    transforms = [{"type": "mosaic", "size": 32, "epochs": [0, 1]}, {"type": "flip"}]
    settings = config(photos, 8, tail=tail, order={"type": "shuffle"}, transforms=transforms)

    def train(state=None):
        with Loader(settings) as loader:
            if state:
                loader.load_state_dict(state)
            for number in range(loader.epoch, 3):
                loader.set_epoch(number)
                for batch in loader:
                    yield fingerprint(batch), json.dumps(loader.state_dict())

    unbroken = list(train())
    for step, (_, state) in enumerate(unbroken, 1):
        assert list(train(json.loads(state))) == unbroken[step:] and len(state) < 2000


@pytest.mark.slow
def test_a_run_resumes_with_other_workers_and_transport_under_another_path(photos, tmp_path):
    settings = config(photos, workers=2, **AUGMENTED)
    state = state_after(settings, 7)
    assert (state["format"], state["epoch"], state["step"]) == (1, 1, 2)
    moved = config(photos | {"path": str(shutil.copytree(photos["path"], tmp_path / "moved"))}, **AUGMENTED)
    with Loader(with_runtime(moved, workers=1, transport="zmq")) as loader:
        loader.load_state_dict(state)
        assert take(loader, 6) == undisturbed(settings, 13)[7:]


def test_resuming_reads_nothing_that_it_skips(tmp_path):
    with Loader(config(python_source("Counted", log=str(tmp_path / "calls")))) as loader:
        loader.load_state_dict(loader.state_dict() | {"epoch": 90, "step": 9})
        list(loader)
    assert (tmp_path / "calls").read_text().split() == [
        "0",
        "36",
        "37",
        "38",
        "39",
    ]  # the first shows what kind it gives


def test_another_number_of_gpus_gets_the_same_samples_at_each_step(photos):
    settings = config(photos, **AUGMENTED)
    with Loader(settings) as one, SplitLoader(settings, gpus=4) as four:
        four.load_state_dict(state_after(settings, 3, rank=1, world_size=2))
        for batch, step in zip(list(one.steps(9))[3:], four.steps(6), strict=True):
            assert batch.names == [part.names[0] for part in step]
            assert batch.sizes.tolist() == [part.sizes[0].tolist() for part in step]
            for image, (height, width), part in zip(batch.images, batch.sizes, step, strict=True):
                assert np.array_equal(image[:, :height, :width], part.images[0, :, :height, :width])  # so flips too


def test_pairs_refuse_another_number_of_gpus(photos):
    settings = config(photos, 8, order={"type": "pairs"})
    with Loader(settings) as loader, pytest.raises(ConfigError, match="world_size is 2 in the checkpoint and 1 now"):
        loader.load_state_dict(state_after(settings, 1, rank=0, world_size=2))


def test_a_changed_stream_or_dataset_is_refused_with_what_differs_unless_overridden(own_photos):
    state = state_after(config(own_photos), 2)
    picture(Path(own_photos["path"], "a/new.png"))
    with Loader(config(own_photos, 5)) as loader:
        with pytest.raises(ConfigError, match=r"batch_size is 4 in the checkpoint and 5 now; data.hash.*21 in"):
            loader.load_state_dict(state)
        loader.load_state_dict(state, strict=False)
        assert next(iter(loader)).step == 2


def test_a_moved_box_changes_the_dataset(shapes, tmp_path):
    content = json.loads(Path(shapes["annotations"]).read_text())
    content["annotations"][9]["bbox"][0] += 1
    (tmp_path / "edited.json").write_text(json.dumps(content))
    with Loader(config(shapes | {"annotations": str(tmp_path / "edited.json")})) as loader:
        state = state_after(config(shapes), 1)
        with pytest.raises(ConfigError, match=r"data\.hash"):
            loader.load_state_dict(state)


@pytest.mark.parametrize(("state", "message"), [({"format": 2}, "Upgrade"), ({"epoch": 1}, "not what state_dict")])
def test_a_foreign_checkpoint_is_refused(photos, state, message):
    with Loader(config(photos)) as loader, pytest.raises(ConfigError, match=message):
        loader.load_state_dict(state)


def test_ranks_that_disagree_are_told_what_differs(photos):
    states = [state_after(config(photos, seed=seed), 1) for seed in (1, 1, 2)]
    check_agreement(states[:2])
    with pytest.raises(ConfigError, match="seed is 1 on rank 0 and 2 on rank 2"):
        check_agreement(states)


def test_a_checkpoint_is_the_same_with_and_without_a_daemon_and_with_defaults_spelled_out(photos):
    spelled_out = config(photos, seed=0, transforms=[{"type": "flip", "horizontal": 0.5}], output={"layout": "CHW"})
    with Loader(spelled_out) as one, Loader(config(photos, workers=1, transforms=[{"type": "flip"}])) as other:
        assert one.state_dict() == other.state_dict()
