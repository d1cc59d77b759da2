"""Makes one of our DataLoaders out of the user's, whatever its class, and finds it within an object that wraps it."""

from collections.abc import Callable
from functools import cache
from inspect import signature
from types import new_class
from typing import Any, TypeVar, cast

import torch.utils.data
from torch.utils.data.dataloader import _BaseDataLoaderIter

from prefetch.errors import ConfigError
from prefetch.torch.dataloader import DataLoader
from prefetch.torch.epoch import Epoch

T = TypeVar("T")

_DECIDED_BY_A_BATCH_SAMPLER = ("batch_size", "shuffle", "sampler", "drop_last")


def is_a_loader(value: Any) -> bool:
    """Not by `isinstance`, since Accelerate's wrappers pretend to be one."""
    return issubclass(type(value), torch.utils.data.DataLoader) and "base_dataloader" not in vars(value)


def with_inner_loader(wrapper: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of an object that holds a DataLoader, such as timm's PrefetchLoader, with that one changed."""
    inner = {name: value for name, value in getattr(wrapper, "__dict__", {}).items() if _holds_a_loader(value)}
    if not inner:
        raise ConfigError(
            f"convert takes a torch DataLoader or an object that holds one, not a {type(wrapper).__name__}."
        )
    copy = object.__new__(type(wrapper))
    vars(copy).update(vars(wrapper) | {name: change(value) for name, value in inner.items()})
    return copy


def _holds_a_loader(value: Any) -> bool:
    held = vars(value).values() if hasattr(value, "__iter__") and hasattr(value, "__dict__") else ()
    return is_a_loader(value) or any(map(is_a_loader, held))


def has_own_workers(loader: Any) -> bool:
    """As torchdata's StatefulDataLoader has."""
    return type(loader)._get_iterator not in (torch.utils.data.DataLoader._get_iterator, DataLoader._get_iterator)


def rebuilt(loader: torch.utils.data.DataLoader[T], collate: Callable[..., Any]) -> DataLoader[T]:
    """Our DataLoader with the same arguments. That of a subclass keeps its class, its methods and its attributes."""
    if type(loader) not in (torch.utils.data.DataLoader, DataLoader):
        return cast(DataLoader[T], _adopted(loader, collate))
    names = [name for name in signature(torch.utils.data.DataLoader.__init__).parameters if hasattr(loader, name)]
    options = {name: getattr(loader, name) for name in names if name not in ("dataset", "shuffle")}
    has_a_batch_sampler = loader.batch_size is None and loader.batch_sampler is not None
    for name in _DECIDED_BY_A_BATCH_SAMPLER if has_a_batch_sampler else ("batch_sampler",):
        options.pop(name, None)
    if isinstance(loader.dataset, torch.utils.data.IterableDataset):
        options["sampler"] = None
    new = DataLoader(loader.dataset, **options | {"collate_fn": collate})
    added = {
        name: value for name, value in vars(loader).items() if name not in vars(new) and not name.startswith("__pl_")
    }
    vars(new).update(added)  # what the script has set on it, but not Lightning's record of the old arguments
    return new


@cache
def _class_over(subclass: type) -> type:
    """The subclass comes first, so that its calls of `super()` reach our DataLoader."""

    def reduce(self: Any) -> tuple[Any, ...]:
        return _new, (subclass,), self.__getstate__()

    if issubclass(subclass, DataLoader):
        return subclass
    members = {"__module__": subclass.__module__, "__reduce__": reduce}
    return new_class(subclass.__name__, (subclass, DataLoader), exec_body=lambda body: body.update(members))


def _new(subclass: type) -> Any:
    return object.__new__(_class_over(subclass))


def _adopted(loader: Any, collate: Callable[..., Any]) -> Any:
    """Its constructor is not run again, since nothing tells which arguments it takes."""
    new = _new(type(loader))
    vars(new).update(vars(loader) | {"collate_fn": collate, "_iterator": None})
    new._set_up_prefetching()
    for name, value in vars(loader).items():
        if isinstance(value, _BaseDataLoaderIter | Epoch) and name != "_iterator":  # as an endless loader keeps one
            vars(new)[name] = _begun_when_asked(new)
    return new


def _begun_when_asked(loader: DataLoader[Any]) -> Any:
    yield from DataLoader.__iter__(loader)
