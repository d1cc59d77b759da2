# For torchvision's detection models, which resize and normalise by themselves.
streams:
  train:
    source: {type: coco, images: train2017, annotations: annotations/instances_train2017.json, keep_empty: false}
    batch_size: 16  # all GPUs together
    order: {type: shuffle, group_by_aspect: true}
    transforms:
      - {type: flip, horizontal: 0.5}
      - {type: filter_boxes, keep_crowds: false}
    output: {dtype: uint8}
  val:
    source: {type: coco, images: val2017, annotations: annotations/instances_val2017.json}
    batch_size: 16
    output: {dtype: uint8}
