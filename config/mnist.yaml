# MNIST or Fashion-MNIST, as downloaded.
streams:
  train:
    source: {type: mnist, images: train-images-idx3-ubyte.gz, labels: train-labels-idx1-ubyte.gz}
    batch_size: 128  # all GPUs together
    order: {type: shuffle}
    output: &output {channels: gray, normalize: dataset}
  val:
    source: {type: mnist, images: t10k-images-idx3-ubyte.gz, labels: t10k-labels-idx1-ubyte.gz}
    batch_size: 128
    output: *output
