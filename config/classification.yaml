# ImageNet-style classification, from a subfolder for each class.
streams:
  train:
    source: {type: folder, path: train}
    batch_size: 256  # all GPUs together
    order: {type: shuffle}
    transforms:
      - {type: random_resized_crop, size: 224, interpolation: antialias}
      - {type: flip, horizontal: 0.5}
    output: {normalize: imagenet}
  val:
    source: {type: folder, path: val}
    batch_size: 256
    transforms:
      - {type: resize, short_edge: 256, interpolation: antialias, rounding: torchvision}
      - {type: center_crop, size: 224}
    output: {normalize: imagenet}
