"""A classifier in Keras. The config needs `layout: HWC`.

python examples/with_keras.py CONFIG
"""

import sys

import keras

import prefetch

EPOCHS = 5

with prefetch.Loader(sys.argv[1], "train") as train, prefetch.Loader(sys.argv[1], "val") as val:
    model = keras.Sequential(
        [
            keras.Input(train.image_shape),
            keras.layers.Conv2D(16, 3, strides=2, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(len(train.classes), activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.AdamW(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
    for epoch in range(EPOCHS):
        batches = ((batch.images, batch.labels) for batch in train)
        model.fit(batches, steps_per_epoch=len(train), initial_epoch=epoch, epochs=epoch + 1, shuffle=False, verbose=0)
    _, accuracy = model.evaluate(((batch.images, batch.labels) for batch in val), steps=len(val), verbose=0)
    print(f"accuracy {accuracy:.3f}")
