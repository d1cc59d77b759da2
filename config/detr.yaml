# DETR: resize, or crop and then resize.
streams:
  train:
    source: {type: coco, images: train2017, annotations: annotations/instances_train2017.json}
    batch_size: 16  # all GPUs together
    order: {type: shuffle}
    transforms:
      - {type: flip, horizontal: 0.5}
      - type: one_of
        choices:
          - []
          - - {type: resize, short_edge: [400, 500, 600], interpolation: antialias}
            - {type: random_crop, size: 384, max_size: 600}
      - type: resize
        short_edge: [480, 512, 544, 576, 608, 640, 672, 704, 736, 768, 800]
        max_size: 1333
        interpolation: antialias
      - {type: filter_boxes, keep_crowds: false}
    output: {normalize: imagenet}
  val:
    source: {type: coco, images: val2017, annotations: annotations/instances_val2017.json}
    batch_size: 16
    transforms:
      - {type: resize, short_edge: 800, max_size: 1333, interpolation: antialias}
    output: {normalize: imagenet}
