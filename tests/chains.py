"""Hypothesis strategies for chains of transforms."""

from hypothesis import strategies as st

interpolations = st.sampled_from(["linear", "antialias", "nearest", "cubic"])


def transform(kind, **fields):
    return st.fixed_dictionaries({"type": st.just(kind), **fields})


def geometric(sides, fills):
    sizes = st.lists(sides, min_size=2, max_size=2)
    return st.one_of(
        transform(
            "resize", size=sizes, interpolation=interpolations, rounding=st.sampled_from(["nearest", "torchvision"])
        ),
        transform("resize", short_edge=sizes, max_size=st.just(220), interpolation=interpolations),
        transform("flip", vertical=st.just(0.5)),
        transform("random_crop", size=sizes, padding=st.integers(0, 20), fill=fills),
        transform("center_crop", size=sizes, fill=fills),
        transform("random_resized_crop", size=sizes, scale=st.just([0.4, 1]), interpolation=interpolations),
        transform("pad", padding=st.lists(st.integers(0, 9), min_size=4, max_size=4), size=sides, fill=fills),
        transform("zoom_out", scale=st.just([1, 1.4]), fill=fills),
        transform("rotate90"),
        transform("letterbox", size=sizes, fill=fills),
        transform("scale_jitter", size=sizes, scale=st.just([0.6, 1.6]), fill=fills),
    )


strengths = st.sampled_from([0, 0.3])
photometric = st.one_of(
    transform(
        "color_jitter",
        brightness=strengths,
        contrast=strengths,
        saturation=strengths,
        hue=st.sampled_from([0, 0.1]),
        space=st.sampled_from(["rgb", "hsv"]),
        chance=st.sampled_from([0.5, 1]),
    ),
    st.sampled_from([{"type": kind} for kind in ("erase", "blur", "grayscale", "solarize", "shuffle_channels")]),
)
turns = {"degrees": st.just(40), "shear": st.sampled_from([0, 10]), "perspective": st.sampled_from([0, 0.001])}
mixing = st.sampled_from([{"type": "mixup"}, {"type": "cutmix"}])
policies = transform("rand_augment", style=st.sampled_from(["torchvision", "timm"])) | transform("trivial_augment")


def affine(fills):
    kernels = st.sampled_from(["linear", "linear", "nearest", "cubic"])
    return transform("affine", translate=st.just(0.1), scale=st.just(0.2), fill=fills, interpolation=kernels, **turns)


def mosaic(sides, **fields):
    fields |= {"size": sides, "recent": st.sampled_from([0, 3])}
    return transform("mosaic", **fields) | transform("mosaic", **fields, **turns)


def with_choices(branches, longest=2):
    by_chance = branches.map(lambda one: one | {"chance": 0.5})
    choices = st.lists(st.lists(branches, max_size=longest), min_size=1, max_size=2)
    return st.one_of(branches, branches, by_chance, transform("one_of", choices=choices))
