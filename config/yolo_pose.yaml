# YOLO for keypoints, from a data.yaml with kpt_shape and flip_idx: mosaic, HSV jitter and flips.
streams:
  train:
    source: {type: yolo, path: data.yaml, split: train, targets: [boxes, keypoints]}
    batch_size: 16  # all GPUs together
    order: {type: shuffle}
    transforms:
      - {type: mosaic, size: 640, scale: [0.5, 1.5], translate: 0.1, recent: 128, epochs: [0, 290]}
      - {type: letterbox, size: 640, epochs: [290, null]}
      - {type: affine, scale: 0.5, translate: 0.1, fill: 114, epochs: [290, null]}
      - {type: color_jitter, space: hsv, hue: 0.015, saturation: 0.7, brightness: 0.4}
      - {type: flip, horizontal: 0.5}  # left and right keypoints change places
      - {type: filter_boxes, min_size: 2, min_visibility: 0.1, max_aspect: 100}
    output: {normalize: {divide: 255}}
  val:
    source: {type: yolo, path: data.yaml, split: val, targets: [boxes, keypoints]}
    batch_size: 16
    transforms:
      - {type: letterbox, size: 640}
    output: {normalize: {divide: 255}}
