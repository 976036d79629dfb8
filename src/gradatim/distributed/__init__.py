"""Data parallelism on MPI. Without `mpiexec`, a script runs as one rank."""

from gradatim.distributed.collectives import all_reduce, broadcast, rank, shard, world_size
from gradatim.distributed.data_parallel import DataParallel

__all__ = ["DataParallel", "all_reduce", "broadcast", "rank", "shard", "world_size"]
