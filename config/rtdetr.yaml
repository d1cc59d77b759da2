# RT-DETR: colour, zoom out, IoU crop and flip, with one random size for each step.
streams:
  train:
    source: {type: coco, images: train2017, annotations: annotations/instances_train2017.json}
    batch_size: 16  # all GPUs together
    order: {type: shuffle}
    transforms:
      - {type: filter_boxes, keep_crowds: false}
      - {type: color_jitter, brightness: 0.125, chance: 0.5}
      - {type: color_jitter, contrast: 0.5, chance: 0.5}
      - {type: color_jitter, saturation: 0.5, chance: 0.5}
      - {type: color_jitter, hue: 0.05, chance: 0.5}
      - {type: shuffle_channels, chance: 0.5}
      - {type: zoom_out, scale: [1, 4], chance: 0.5}
      - {type: iou_crop, chance: 0.8}
      - {type: flip, horizontal: 0.5}
      - {type: resize, size: 640, interpolation: antialias}
      - {type: filter_boxes, min_size: 1}
      - {type: resize, short_edge: [480, 512, 544, 576, 608, 640, 640, 640, 672, 704, 736, 768, 800], per: step}
    output: {normalize: {divide: 255}}
  val:
    source: {type: coco, images: val2017, annotations: annotations/instances_val2017.json}
    batch_size: 16
    transforms:
      - {type: resize, size: 640, interpolation: antialias}
    output: {normalize: {divide: 255}}
