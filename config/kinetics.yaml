# Video classification as on Kinetics: clips of 16 frames, from a subfolder of videos for each class.
streams:
  train:
    source: {type: folder, path: train, video: {frames: 16, stride: 4}}  # a random clip of each video
    batch_size: 32  # all GPUs together
    order: {type: shuffle}
    transforms:
      - {type: random_resized_crop, size: 224, scale: [0.3, 1.0], interpolation: antialias}
      - {type: flip, horizontal: 0.5}
    output: {normalize: imagenet}  # batch.images is (N, T, C, H, W)
  val:
    source: {type: folder, path: val, video: {frames: 16, stride: 4}}  # the middle clip. To test, add clips: 5
    batch_size: 32
    transforms:
      - {type: resize, short_edge: 256, interpolation: antialias}
      - {type: center_crop, size: 224}
    output: {normalize: imagenet}
