# CIFAR-10 or CIFAR-100, as downloaded.
streams:
  train:
    source: {type: cifar, path: cifar-10-python.tar.gz, split: train}
    batch_size: 128  # all GPUs together
    order: {type: shuffle}
    transforms:
      - {type: random_crop, size: 32, padding: 4}
      - {type: flip, horizontal: 0.5}
    output: {normalize: dataset}
  val:
    source: {type: cifar, path: cifar-10-python.tar.gz, split: test}
    batch_size: 128
    output: {normalize: dataset}
