"""Finds which rank of how many this process is.

The caller's arguments come first, then PyTorch's process group, then the variables that a launcher has set. The group
is often made after the Loader, so the answer can change, and the Loader asks again whenever it is used.
"""

import os
import sys
from typing import NamedTuple

from prefetch.errors import ConfigError

# The innermost launcher comes first: torchrun may run under mpirun, and mpirun under Slurm.
_LAUNCHERS = [
    ("RANK", "WORLD_SIZE"),  # torchrun, Accelerate, DeepSpeed, Ray Train
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),  # MPICH and Intel MPI
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),  # only under srun: a batch script is one process, whatever --ntasks says
]


class RankInfo(NamedTuple):
    rank: int
    world_size: int

    def __str__(self) -> str:
        return f"rank {self.rank} of {self.world_size}"


def _from_group() -> RankInfo | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return RankInfo(distributed.get_rank(), distributed.get_world_size())
    return None


def _from_launcher() -> RankInfo | None:
    names = next((pair for pair in _LAUNCHERS if all(os.environ.get(name) for name in pair)), None)
    if names is None:
        return None
    try:
        place = RankInfo(*(int(os.environ[name]) for name in names))
    except ValueError:
        raise ConfigError(f"The variables {' and '.join(names)} must be whole numbers.") from None
    # `srun -n4 --pty bash` connects only task 0 to the terminal, so a program typed there runs alone.
    is_typed = names[0].startswith(("SLURM", "PMI")) and "SLURM_PTY_PORT" in os.environ and place.rank == 0
    return None if is_typed and "MPI_LOCALNRANKS" not in os.environ else place


class Ranks:
    """One Loader's place. `doubt` says what disagrees with that place, and is otherwise empty."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._given = rank, world_size
        self._group = _from_group()
        self._launcher = _from_launcher()
        self._resolve()

    def refresh(self) -> None:
        """A group that has been destroyed still counts."""
        found = _from_group() or self._group, _from_launcher() or self._launcher
        if found != (self._group, self._launcher):
            self._group, self._launcher = found
            self._resolve()

    def _resolve(self) -> None:
        found = self._group or self._launcher
        rank, world_size = self._given
        if world_size is None:
            world_size = found.world_size if found else 1
        if rank is None:
            if world_size > 1 and not found:
                raise ConfigError(f"world_size is {world_size}, and nothing says which rank this is. Pass rank= too.")
            rank = found.rank if found and world_size != 1 else 0
        if not 0 <= rank < world_size:
            raise ConfigError(f"rank is {rank} and world_size is {world_size}. Ranks count from 0 to world_size - 1.")
        self.place = RankInfo(int(rank), int(world_size))

    @property
    def doubt(self) -> str:
        group, launcher = self._group, self._launcher
        if group and group != self.place:
            return (
                f"The Loader was told that it is {self.place}, and the process group says {group}. It does as told, "
                "so processes may repeat or miss samples. Leave out rank and world_size, unless that is meant."
            )
        if self._given != (None, None):
            return ""
        if group and launcher and group != launcher:
            return (
                f"The launcher's variables say {launcher}, and the process group says {group}. The Loader follows "
                "the group. Pass rank and world_size to choose."
            )
        return ""

    def require_known(self) -> None:
        """Raises ConfigError if this is one of several processes, and nothing says which."""
        stated_size = os.environ.get("WORLD_SIZE", "")
        if self._given == (None, None) and not self._group and not self._launcher and stated_size not in ("", "1"):
            raise ConfigError(
                f"WORLD_SIZE is {stated_size}, but there is no process group and no RANK, so every process would get "
                "every sample. Make the group before the loop, or pass rank and world_size (0 and 1 for all samples)."
            )
