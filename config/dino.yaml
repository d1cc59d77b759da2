# DINO: two global and eight local crops of each photo, from one decode. They arrive in batch.views.
streams:
  train:
    source: {type: folder, path: train}
    batch_size: 64  # all GPUs together
    order: {type: shuffle}
    views:
      global:
        transforms:
          - &large {type: random_resized_crop, size: 224, scale: [0.4, 1.0], interpolation: cubic}
          - &flip {type: flip, horizontal: 0.5}
          - &jitter {type: color_jitter, brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1, chance: 0.8}
          - &grey {type: grayscale, chance: 0.2}
          - {type: blur, sigma: [0.1, 2.0]}
      solarized:  # the second global crop
        transforms: [*large, *flip, *jitter, *grey, {type: blur, chance: 0.1}, {type: solarize, chance: 0.2}]
      local:
        count: 8
        transforms:
          - {type: random_resized_crop, size: 96, scale: [0.05, 0.4], interpolation: cubic}
          - *flip
          - *jitter
          - *grey
          - {type: blur, chance: 0.5}
    output: {normalize: imagenet}
