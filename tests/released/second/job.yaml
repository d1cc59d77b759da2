# /proc/self/cwd is the working folder under one fixed name. A cache's name depends on the absolute paths of its source.
# Of the images, a/4.png is partly transparent. The files in binary/ hold only 0 and 255.
format: 1
reference: null
runtime: {workers: 0}
streams:
  decoded: &usual
    source: {type: folder, path: /proc/self/cwd/images}
    batch_size: 2
    seed: 7
    order: {type: shuffle}
    cache: {path: cache}
    transforms: [{type: random_crop, size: 7}, {type: flip}]
    output: {dtype: uint8, layout: HWC}
  encoded:
    <<: *usual
    cache: {path: cache, holds: encoded}
  materialized:
    <<: *usual
    transforms: [{type: resize, size: 6, interpolation: nearest}, {type: materialize}, {type: flip}]
  shrunk:
    <<: *usual
    transforms: [{type: resize, size: 8}, {type: resize, size: [10, 12]}, {type: materialize}]
  labels:
    <<: *usual
    source: {type: folder, path: /proc/self/cwd/images, maps: {mask: {path: /proc/self/cwd/labels}}}
  binary:
    <<: *usual
    source: &binary {type: folder, path: /proc/self/cwd/images, maps: {mask: {path: /proc/self/cwd/binary}}}
  binary_materialized:
    <<: *usual
    source: *binary
    transforms: [{type: center_crop, size: 6}, {type: materialize}]
  samples:
    <<: *usual
    source: {type: python, factory: "second_code:Boxed", path: /proc/self/cwd}
  own:
    source: {type: python, factory: "second_code:Squares", path: /proc/self/cwd}
    batch_size: 2
    order: {type: shuffle}
    cache: {path: cache}
  part:
    source: {type: folder, path: /proc/self/cwd/images, part: [0, 0.7]}
    batch_size: 2
    order: {type: shuffle}
    output: {dtype: uint8, layout: HWC}
