"""The second stage: takes a draft through the stream's transforms, and then through those of each view."""

import zlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from prefetch.config.streams import Stream
from prefetch.sampling.draws import Draws
from prefetch.system.arrays import Array
from prefetch.workers.assembly.tasks import Task
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.transforms.base import Context
from prefetch.workers.transforms.chain import Chain, after_materialize, apply_all, chain_of

_OBJECTS_AT_ONCE = 1000
_VIEWS = 1 << 33  # the children of a sample's draws from here on belong to its views


class ViewDraft(NamedTuple):
    """One copy of one view. A stream without views has just one, whose name is empty."""

    name: str
    draft: Draft


def transform(draft: Draft, task: Task, stream: Stream, context: Context) -> list[ViewDraft]:
    """Each view's draft, whose programs are then complete."""
    draft, draws = replace(draft, positions=task.rows.positions), task.rows.draws
    draft = _apply(after_materialize(stream.transforms), draft, draws, context)
    if len(task.delivered) < len(draft):  # the other rows were only partners for mixing
        draft, draws = draft[task.delivered], draws[task.delivered]
    if not stream.views:
        return [ViewDraft("", draft)]
    views, draft = [], draft.memoized()
    for name, view in stream.views.items():
        copy_numbers, rows = np.divmod(np.arange(view.count * len(draft)), max(len(draft), 1))
        view_draws = draws[rows].child(_VIEWS + zlib.crc32(name.encode())).child(copy_numbers)
        copies = _apply(chain_of(view.transforms), draft[rows], view_draws, context)
        views += [ViewDraft(name, copies[np.flatnonzero(copy_numbers == number)]) for number in range(view.count)]
    return views


def _apply(chain: Chain, draft: Draft, draws: Draws, context: Context) -> Draft:
    """Samples with many objects go a few at a time, so that the time limit for one sample is not spent on all."""
    counts = np.array([0 if objects is None else len(objects) for objects in draft.objects], np.int64)
    first_of_pair = np.arange(len(draft)) // 2 * 2  # partners stay in one group
    groups = (counts.cumsum() - counts)[first_of_pair] // _OBJECTS_AT_ONCE

    def apply_to_group(_: int, rows: Array, group: Draft) -> Draft:
        context.renderer.recorder.progress.still_working()
        return apply_all(chain, group, draws[rows], context)

    return draft.by_choice(groups, apply_to_group)
