# Person re-identification: 16 identities with 4 images each.
streams:
  train:
    # From crops named like 0002_c1s1_000451_03.jpg: {type: folder, path: bounding_box_train, reid_names: true}
    source: {type: hdf5, path: train.h5, images: image_data, labels: label, relabel: contiguous, extras: [pid, cid]}
    batch_size: 64  # all GPUs together
    order: {type: identity, instances: 4, pair_tables: true}  # or {type: pairs}, or {type: triplets}
    transforms:
      - {type: resize, size: [256, 128]}
      - {type: flip, horizontal: 0.5}
      - {type: random_crop, size: [256, 128], padding: 10}
      - {type: erase, chance: 0.5}
    output: {normalize: imagenet}
  val:
    source: {type: hdf5, path: test.h5, images: image_data, labels: label, ids: id, names: image_name, extras: [pid, cid]}
    batch_size: 64
    transforms:
      - {type: resize, size: [256, 128]}
    output: {normalize: imagenet}
