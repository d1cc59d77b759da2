"""Puts our answers in place of the libraries' functions. They answer only in a thread that is making a batch."""

import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

from prefetch.system.posix import register_at_fork
from prefetch.system.wrapping import wrapped
from prefetch.torch.conversion import calls, composes
from prefetch.torch.conversion.attempt import Attempt, current_attempt
from prefetch.torch.conversion.pillow_images import open_image


def _repeats_draws(attempt: Attempt, original: Any, *arguments: Any, **options: Any) -> Any:
    attempt.note_repeated_draws()
    return original(*arguments, **options)


def _seeds_a_pipeline(attempt: Attempt, original: Any, compose: Any, *arguments: Any, **options: Any) -> Any:
    caller = sys._getframe(2).f_globals.get("__name__", "")
    is_given = any(value is not None for value in (*arguments, *options.values()))
    if is_given and (original.__name__ == "set_random_seed" or not caller.startswith(("prefetch.", "albumentations."))):
        attempt.seeded_by_user.add(id(compose))
    return original(compose, *arguments, **options)


_SEEDING = (
    "random:seed",
    "random:setstate",
    "numpy.random:seed",
    "numpy.random:set_state",
    "torch:manual_seed",
    "torch:set_rng_state",
)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "PIL.Image:open": open_image,
    "cv2:imread": calls.imread,
    "cv2:imdecode": calls.imdecode,
    "torchvision.io.image:decode_image": calls.decode_image,
    "torchvision.transforms.functional:to_tensor": calls.to_tensor,
    "torchvision.transforms.functional:pil_to_tensor": calls.pil_to_tensor,
    "torchvision.transforms.functional:normalize": calls.normalize,
    **dict.fromkeys(_SEEDING, _repeats_draws),
}
_METHODS: dict[tuple[str, str, str], Callable[..., Any]] = {
    ("torchvision.transforms", "Compose", "__call__"): composes.torchvision_v1,
    ("torchvision.transforms.v2", "Compose", "forward"): composes.torchvision_v2,
    ("albumentations", "Compose", "__call__"): composes.albumentations,
    ("albumentations", "BaseCompose", "set_random_seed"): _seeds_a_pipeline,
    ("albumentations", "BaseCompose", "set_random_state"): _seeds_a_pipeline,
    ("torchvision.transforms.v2", "Transform", "forward"): composes.step_of_v2,
}


def _is_the_librarys(name: str, function: Any) -> bool:
    """Scripts replace such functions too. We stand in only for the real ones, but `Image.open` is always called."""
    home = getattr(function, "__globals__", {}).get("__name__", name)  # a built-in has no globals
    return name == "PIL.Image:open" or name in _SEEDING or re.split("[.:]", home)[0] == re.split("[.:]", name)[0]


def _function_named(name: str) -> Any:
    module, _, attribute = name.partition(":")
    return getattr(sys.modules.get(module), attribute, None)


def _function(answer: Callable[..., Any], original: Any, *arguments: Any, **options: Any) -> Any:
    attempt = current_attempt()
    if not (attempt and attempt.findings.speeds_up) or sys._getframe(2).f_globals.get("__name__", "").startswith(
        "prefetch."
    ):
        return original(*arguments, **options)
    return answer(attempt, original, *arguments, **options)


def _method(answer: Callable[..., Any], original: Any) -> Any:
    @wraps(original)
    def method(*arguments: Any, **options: Any) -> Any:
        attempt = current_attempt()
        return answer(attempt, original, *arguments, **options) if attempt else original(*arguments, **options)

    return method


class _Installation:
    """Several loaders without workers may make batches at once, so the last one to finish removes it."""

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, ExitStack()
        register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.Lock()))

    def add_user(self) -> None:
        with self._lock:
            self._users += 1
            if self._users > 1:
                return
            names = [name for name in _FUNCTIONS if _is_the_librarys(name, _function_named(name))]
            answers = {name: partial(_function, _FUNCTIONS[name]) for name in names}
            self._undo.enter_context(wrapped(answers, is_thorough=False))
            for (module, class_name, name), answer in _METHODS.items():
                owner = getattr(sys.modules.get(module), class_name, None)
                if (original := getattr(owner, "__dict__", {}).get(name)) and _is_the_librarys(module, original):
                    self._undo.callback(setattr, owner, name, original)
                    setattr(owner, name, _method(answer, original))

    def remove_user(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()

    @property
    def is_in_place(self) -> bool:
        return self._users > 0


_installation = _Installation()


@contextmanager
def interposed(for_good: bool) -> Iterator[None]:
    """A worker keeps our answers in place `for_good`, which saves looking for the functions in each batch."""
    if for_good and not _installation.is_in_place:
        _installation.add_user()
    _installation.add_user()
    try:
        yield
    finally:
        _installation.remove_user()
