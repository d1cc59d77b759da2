# Your own dataset class, from my_data.py beside this file.
streams:
  train:
    source: {type: python, factory: "my_data:MyDataset", args: {split: train}}
    batch_size: 16  # all GPUs together
    order: {type: shuffle}
