# Semantic segmentation, from a folder of images and a folder of label maps with the same names.
streams:
  train:
    source:
      type: folder
      path: images/train
      maps: {mask: {path: masks/train, kind: labels}}  # arrives as batch.maps["mask"]; fill and padding are 255
    batch_size: 16  # all GPUs together
    order: {type: shuffle}
    transforms:
      - {type: scale_jitter, size: 512, scale: [0.5, 2.0], interpolation: antialias}
      - {type: flip, horizontal: 0.5}
      - {type: color_jitter, brightness: 0.125, contrast: 0.5, saturation: 0.5, hue: 0.1, chance: 0.5}
    output: {normalize: imagenet}
  val:
    source:
      type: folder
      path: images/val
      maps: {mask: {path: masks/val, kind: labels}}
    batch_size: 16
    transforms:
      - {type: resize, short_edge: 512, max_size: 2048, interpolation: antialias}
    output: {normalize: imagenet, pad_to_multiple: 32}
