"""Maps the seeds of a run onto devices."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from hsl_jax.data.packing import Tiling
from hsl_jax.data.replay import ReplayBuffer
from hsl_jax.ops import data_parallel
from hsl_jax.ops.gru import use_gru_kernel
from hsl_jax.ops.precision import use_precision
from hsl_jax.runtime.xla_options import CompilerOptions, get_cpu_compiler_options

BY_SEED = PartitionSpec("seeds")
BY_SEED_AND_SLOT = PartitionSpec("seeds", data_parallel.AXIS)


@dataclass(frozen=True)
class DeviceLayout:
    """Arrays lead with a seed axis. Padding seeds, which never train, make its shards equal."""

    mesh: Mesh
    padded_seed_count: int
    vmapped: bool
    """A device vmaps its seeds, for few large kernels, or loops over them, for cache locality."""
    tiling: Tiling
    eval_width: int
    """The number of episodes that an evaluation runs in parallel."""
    mixed_precision: bool
    gru_kernel: bool
    gru_kernel_failure: str | None
    """Why the start-up check rejected the kernel, if it did."""

    @property
    def sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, BY_SEED)

    @property
    def replay_sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, BY_SEED_AND_SLOT)

    def get_compiler_options(self, runs_once: bool = False) -> CompilerOptions:
        on_cpu = self.mesh.devices.flat[0].platform == "cpu"
        return get_cpu_compiler_options(runs_once) if on_cpu else {}

    def describe(self) -> str:
        device = self.mesh.devices.flat[0]
        seeds = "vmapped" if self.vmapped else "run sequentially"
        if self.mesh.shape[data_parallel.AXIS] > 1:
            seeds = f"on {self.mesh.shape[data_parallel.AXIS]} devices each"
        precision = "mixed precision" if self.mixed_precision else "float32"
        gru = "Mosaic GPU" if self.gru_kernel else "XLA"
        gru += f" ({self.gru_kernel_failure})" if self.gru_kernel_failure else ""
        return f"{self.mesh.size} x {device.device_kind}, seeds {seeds}, {precision}, GRU by {gru}"

    def shard_to_devices(self, per_seed: PyTree) -> PyTree:
        """Shards host arrays that have one entry per seed. Padding seeds get zeros."""

        def shard_leaf(values: np.ndarray) -> jax.Array:
            padded = np.zeros((self.padded_seed_count, *values.shape[1:]), values.dtype)
            padded[: len(values)] = values
            return shard_array(padded, self.sharding)

        return jax.tree.map(shard_leaf, per_seed)

    def gather_to_host(self, per_seed: PyTree) -> PyTree:
        """The values of all seeds, padding included, on every host."""
        if jax.process_count() == 1:
            return jax.device_get(per_seed)
        return multihost_utils.process_allgather(per_seed, tiled=True)

    def gather_seeds(self, per_seed: PyTree, indices: slice) -> PyTree:
        """The seeds at `indices`, on every host. Slicing on the devices would copy all to each."""

        def gather_leaf(x: jax.Array) -> np.ndarray:
            if not x.is_fully_addressable:
                return self.gather_to_host(x)[indices].copy()
            result = np.empty((indices.stop - indices.start, *x.shape[1:]), x.dtype)
            for shard in x.addressable_shards:
                start, stop, _ = shard.index[0].indices(self.padded_seed_count)
                for index in range(max(start, indices.start), min(stop, indices.stop)):
                    values = np.asarray(shard.data)[index - start]
                    result[index - indices.start, *shard.index[1:]] = values
            return result

        return jax.tree.map(gather_leaf, per_seed)

    def map_over_seeds(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """Maps a function of one seed's arguments over the seed axis."""
        if self.vmapped:
            return self._map_over_devices(jax.vmap(function))
        return self._map_over_devices(lambda *args: jax.lax.map(lambda x: function(*x), args))

    def map_over_seeds_with_replay(
        self, function: Callable[[PyTree, ReplayBuffer], tuple[PyTree, ReplayBuffer]]
    ) -> Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]:
        """Like `map_over_seeds`, for a function that updates its seed's replay buffer in place."""

        def run_one(args: PyTree, storage: PyTree, index: PyTree = None) -> tuple[PyTree, PyTree]:
            result, replay = function(args, ReplayBuffer(storage, index))
            return result, replay.storage

        def run_sequentially(args: PyTree, storage: PyTree) -> tuple[PyTree, PyTree]:
            indices = np.arange(self.padded_seed_count // self.mesh.shape["seeds"], dtype=np.int32)
            return jax.lax.scan(
                lambda storage, x: run_one(x[1], storage, x[0])[::-1], storage, (indices, args)
            )[::-1]

        run_all = jax.vmap(run_one) if self.vmapped else run_sequentially
        return self._map_over_devices(run_all, (BY_SEED, BY_SEED_AND_SLOT))

    def _map_over_devices(
        self, function: Callable[..., PyTree], specs: PyTree = BY_SEED
    ) -> Callable[..., PyTree]:
        def run_shard(*args: PyTree) -> PyTree:
            with use_precision(self.mixed_precision), use_gru_kernel(self.gru_kernel):
                return function(*args)

        return jax.shard_map(
            run_shard, mesh=self.mesh, in_specs=specs, out_specs=specs, check_vma=False
        )


def shard_array(values: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """Shards an array of which every host has a copy."""
    return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)
