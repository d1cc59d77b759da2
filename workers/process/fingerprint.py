"""All that must be equal on two machines for them to make the same bytes."""

import hashlib
import sys

import cv2
import numpy as np

from prefetch.config.streams import Config
from prefetch.errors import ConfigError, SampleError
from prefetch.ipc import serialize
from prefetch.ipc.protocol import ShardRequest
from prefetch.shard.contents import Shard
from prefetch.workers.assembly.pipeline import Pipeline
from prefetch.workers.indexing.build import StreamIndex
from prefetch.workers.recorder import Recorder

_PROBES = 8


def fingerprint_of(config: Config, index: dict[str, StreamIndex], recorder: Recorder) -> dict[str, str]:
    facts = {"OpenCV": cv2.__version__, "NumPy": np.__version__}
    for name, stream in config.streams.items():
        info = index[name].info
        stream_facts = info.settings | {
            "data (a hash of names and annotations)": info.data_hash,
            "normalisation": info.normalization,
            "content (a hash of a few finished samples)": _probe(Pipeline(stream, index[name], recorder), info.samples),
        }
        for code in stream.user_code():
            file = code.file()  # an object comes with the daemon's config
            stream_facts[f"code of {code.target}"] = file and hashlib.sha256(file.read_bytes()).hexdigest()[:16]
        facts |= {f"streams.{name}.{key}": str(value) for key, value in stream_facts.items()}
    # Only the user's code loads these.
    libraries = [name for name in ("torch", "torchvision", "albumentations") if name in sys.modules]
    has_user_code = any(stream.user_code() for stream in config.streams.values())
    return facts | {name: str(sys.modules[name].__version__) for name in libraries if has_user_code}


def _probe(pipeline: Pipeline, samples: int) -> str:
    """Catches other pixels under the same names, and processors that round differently."""
    hashed = hashlib.sha256()
    for sample in np.linspace(0, samples - 1, _PROBES).astype(int).tolist():
        try:
            shard = pipeline.make_shard(ShardRequest(0, 0, [sample]), 0, 1, serialize.Memory())
            hashed.update(serialize.dump([shard.value, shard.views], remote=True))
        except SampleError:
            hashed.update(b"unreadable")
        except TypeError as error:
            raise ConfigError(
                f"runtime.remote cannot be used: {error}. Return arrays, tensors and built-in types."
            ) from None
    return hashed.hexdigest()[:16]


def digest_of(shard: Shard) -> str:
    """Of all that the trainer gets, and of nothing that depends on the machine, such as the paths in its notes."""

    def content(one: Shard) -> object:
        return one.value, one.masks, {name: list(map(content, copies)) for name, copies in one.views.items()}

    return hashlib.sha256(serialize.dump(content(shard), remote=True)).hexdigest()[:16]
