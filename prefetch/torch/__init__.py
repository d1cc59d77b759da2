"""prefetch for PyTorch. It needs the `torch` extra."""

from prefetch.torch.batch import Batch
from prefetch.torch.conversion.converter import convert
from prefetch.torch.dataloader import DataLoader
from prefetch.torch.loader import Loader, SplitLoader

__all__ = ["Batch", "DataLoader", "Loader", "SplitLoader", "convert"]
