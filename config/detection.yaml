# Multi-scale Faster R-CNN or Mask R-CNN on COCO, as in detectron2.
streams:
  train:
    source:
      type: coco
      images: train2017
      annotations: annotations/instances_train2017.json
      targets: [boxes]  # add masks for Mask R-CNN
      keep_empty: false
    batch_size: 16  # all GPUs together
    order: {type: shuffle, group_by_aspect: true}
    transforms:
      - {type: resize, short_edge: [640, 672, 704, 736, 768, 800], max_size: 1333, interpolation: antialias}
      - {type: flip, horizontal: 0.5}
      - {type: filter_boxes, keep_crowds: false}
    output: &output {normalize: imagenet, pad_to_multiple: 32}
  val:
    source: {type: coco, images: val2017, annotations: annotations/instances_val2017.json}
    batch_size: 16
    transforms:
      - {type: resize, short_edge: 800, max_size: 1333, interpolation: antialias}
    output: *output
