# ImageNet as timm and DeiT train it: RandAugment, random erasing, MixUp or CutMix, and smoothed labels.
streams:
  train:
    source: {type: folder, path: train}
    batch_size: 256  # all GPUs together
    order: {type: shuffle}  # for repeated augmentation: {type: shuffle, repeats: 3}
    transforms:
      - {type: random_resized_crop, size: 224, interpolation: cubic}
      - {type: flip, horizontal: 0.5}
      - {type: rand_augment, style: timm, magnitude: 9, magnitude_std: 0.5, interpolation: cubic}
      - {type: erase, chance: 0.25}  # to 0; DeiT erases to noise
      - {type: one_of, choices: [[{type: mixup, alpha: 0.8}], [{type: cutmix, alpha: 1.0}]]}
    output: {normalize: imagenet, label_smoothing: 0.1}  # train on batch.soft_labels
  val:
    source: {type: folder, path: val}
    batch_size: 256
    transforms:
      - {type: resize, short_edge: 256, interpolation: cubic, rounding: torchvision}
      - {type: center_crop, size: 224}
    output: {normalize: imagenet}
