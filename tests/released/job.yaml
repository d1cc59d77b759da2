# /proc/self/cwd is the working folder under one fixed name. A cache's name depends on the absolute paths of its source.
format: 1
reference: null
runtime: {workers: 0}
streams:
  decoded:
    source: {type: folder, path: /proc/self/cwd/images}
    batch_size: 2
    seed: 7
    order: {type: shuffle}
    cache: {path: cache}
    transforms:
      - {type: random_crop, size: 8, padding: 2, fill: 9}
      - {type: flip, horizontal: 0.5, vertical: 0.5}
      - {type: erase}
    output: {dtype: uint8}
  materialized:
    source: {type: coco, images: /proc/self/cwd/images, annotations: /proc/self/cwd/objects.json, targets: [boxes, masks]}
    batch_size: 2
    order: {type: shuffle, group_by_aspect: true}
    tail: wrap
    cache: {path: cache}
    transforms:
      - {type: resize, size: [20, 24], interpolation: nearest}
      - {type: python, function: "released_code:inverted", path: /proc/self/cwd}
      - {type: materialize}
      - {type: random_crop, size: 16}
      - {type: flip}
    output: {dtype: uint8, layout: HWC}
  own:
    source: {type: python, factory: "released_code:Squares", args: {count: 6}, path: /proc/self/cwd}
    batch_size: 2
    order: {type: shuffle}
    cache: {path: cache}
