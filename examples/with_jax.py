"""A classifier in JAX. The config needs images of one size.

python examples/with_jax.py CONFIG
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import prefetch

EPOCHS = 5
LEARNING_RATE = 0.01


def on_device(loader):
    """Each batch's images and labels, in memory that JAX owns.

    A batch lies in shared memory, which is refilled once the last NumPy view of it is gone. JAX copies in the
    background, and on the CPU `device_put` may not copy at all. So ask for a copy, and hold the batch until it is done.
    The step before it goes on running meanwhile.
    """
    for batch in loader:
        yield jax.block_until_ready((jnp.array(batch.images, copy=True), jnp.array(batch.labels, copy=True)))


def logits(weights, images):
    return images.reshape(len(images), -1) @ weights


def loss(weights, images, labels):
    return -jax.nn.log_softmax(logits(weights, images))[jnp.arange(len(labels)), labels].mean()


@jax.jit
def step(weights, images, labels):
    return weights - LEARNING_RATE * jax.grad(loss)(weights, images, labels)


def main(config):
    with prefetch.Loader(config, "train") as train, prefetch.Loader(config, "val") as val:
        weights = jnp.zeros((np.prod(train.image_shape), len(train.classes)))
        for _ in range(EPOCHS):
            for images, labels in on_device(train):
                weights = step(weights, images, labels)
        hits = [logits(weights, images).argmax(axis=1) == labels for images, labels in on_device(val)]
    print(f"accuracy {jnp.concatenate(hits).mean():.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
