# Classification from HDF5 files, in endless batches.
streams:
  train:
    source: {type: hdf5, path: train.h5, images: images, labels: labels, relabel: from_zero, one_hot: true}
    batch_size: 64  # all GPUs together
    order: {type: shuffle}
    tail: wrap
    output: &output {layout: HWC, normalize: {divide: 255}}
  val:
    source: {type: hdf5, path: val.h5, images: images, labels: labels, relabel: from_zero, one_hot: true}
    batch_size: 64
    output: *output
