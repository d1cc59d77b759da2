# Decode and shrink each photo once, and augment it afresh in every epoch.
streams:
  train:
    source: {type: folder, path: train}
    batch_size: 256  # all GPUs together
    order: {type: shuffle}
    cache: {path: cache, max_gb: 100}
    transforms:
      - {type: resize, short_edge: 256, interpolation: antialias}
      - {type: materialize}  # what comes before is cached
      - {type: random_resized_crop, size: 224}
      - {type: flip, horizontal: 0.5}
    output: {normalize: imagenet}
