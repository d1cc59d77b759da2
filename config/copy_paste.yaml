# Simple Copy-Paste: large-scale jitter, and then some of another image's objects pasted by their masks.
streams:
  train:
    source:
      type: coco
      images: train2017
      annotations: annotations/instances_train2017.json
      targets: [boxes, masks]
      keep_empty: false
    batch_size: 16  # all GPUs together
    order: {type: shuffle}  # for a long-tailed set: {type: repeat_factor, threshold: 0.001}
    transforms:
      - {type: flip, horizontal: 0.5}
      - {type: scale_jitter, size: 1024, scale: [0.1, 2.0], interpolation: antialias}
      - {type: copy_paste, share: 0.5}
      - {type: filter_boxes, from_masks: true, keep_crowds: false}
    output: &output {normalize: imagenet, pad_to_multiple: 1024}
  val:
    source: {type: coco, images: val2017, annotations: annotations/instances_val2017.json}
    batch_size: 16
    transforms:
      - {type: resize, short_edge: 1024, max_size: 1024, interpolation: antialias}
    output: *output
