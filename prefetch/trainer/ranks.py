"""Which rank of how many this process is."""

import os

from prefetch.errors import ConfigError

# Slurm's step variable is set only under srun. In a plain batch script one process runs, whatever --ntasks says.
_VARIABLES = [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")]


def resolve_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    names = next((pair for pair in _VARIABLES if all(os.environ.get(name) for name in pair)), None)
    try:
        found_rank, found_size = (int(os.environ[name]) for name in names) if names else (0, 1)
    except ValueError:
        raise ConfigError(f"The variables {' and '.join(names or ())} must be whole numbers.") from None
    world_size = found_size if world_size is None else world_size
    if rank is None:
        if world_size > 1 and not names:
            raise ConfigError(f"world_size is {world_size}, and nothing says which rank this is. Pass rank= too.")
        rank = 0 if world_size == 1 else found_rank
    if not 0 <= rank < world_size:
        raise ConfigError(f"rank is {rank} and world_size is {world_size}. Ranks count from 0 to world_size - 1.")
    return int(rank), int(world_size)
