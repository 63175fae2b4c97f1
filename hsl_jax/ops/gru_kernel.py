"""The GRU's time loop as one Mosaic GPU kernel for each pass: Hopper, width 64, bfloat16.

A block owns 64 rows for all time steps, with the weights in shared memory and the state in
registers. The backward pass recomputes the gates, and a second warpgroup accumulates the weights'
gradients, so that no gate is ever written to global memory.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from hsl_jax.ops.gru_cell import (
    HIDDEN_GATES,
    INPUT_GATES,
    Gates,
    GruWeights,
    compute_gradients,
    compute_hidden,
)

type Ref = Any
type Tile = Float[Array, "64 64"]

TILE = 64
WGMMA = plgpu.Layout.WGMMA
SWIZZLE = (plgpu.TilingTransform((8, TILE)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]
MIN_COLUMNS = 8  # of a tensor core multiplication
# The six weight tiles: which operand each multiplies (x or h), and the gate that it adds to.
WEIGHT_TILES = [(0, gate) for gate in INPUT_GATES] + [(1, gate) for gate in HIDDEN_GATES]


def unroll_with_kernel(
    weights: GruWeights,
    initial: Float[Array, "M 64"],
    x: Float[Array, "T M 64"],
    keep: Float[Array, "T M"],
) -> Float[Array, "T M 64"]:
    """`unroll_gru`, with the rows padded to whole tiles."""
    row_count = len(initial)
    padding = (0, -row_count % TILE)
    tiles = jnp.stack([tile for kernel in weights[:2] for tile in jnp.split(kernel, 3, axis=1)])
    history = _unroll(
        tiles,
        weights.bias,
        jnp.pad(initial, (padding, (0, 0))),
        jnp.pad(x, ((0, 0), padding, (0, 0))),
        jnp.pad(keep, ((0, 0), padding)),
    )
    return history[:, :row_count]


@jax.custom_vjp
def _unroll(tiles: Array, bias: Array, initial: Array, x: Array, keep: Array) -> Array:
    return _run_forward(tiles, bias, initial, x, keep)[0]


def _run_forward(
    tiles: Array, bias: Array, initial: Array, x: Array, keep: Array
) -> tuple[Array, tuple[Array, ...]]:
    def run_block(
        tiles_ref: Ref,
        bias_ref: Ref,
        initial_ref: Ref,
        x_ref: Ref,
        keep_ref: Ref,
        history_ref: Ref,
        pipeline: _Pipeline,
    ) -> None:
        def step(_: Array, hidden: Tile, x_smem: Ref, keep_smem: Ref, output_smem: Ref) -> Tile:
            previous = hidden * _broadcast_vector(keep_smem, axis=0)
            gates = pipeline.compute_gates(_load_input(x_smem), previous.astype(jnp.bfloat16))
            hidden = compute_hidden(gates, previous)
            output_smem[...] = hidden.astype(jnp.bfloat16)
            return hidden

        pipeline.load_weights(tiles_ref, bias_ref)
        hidden = _load_rows(initial_ref)
        pipeline.scan(step, hidden, [(x_ref, 0), (keep_ref, 0)], history_ref, reverse=False)

    inputs = (tiles.astype(jnp.bfloat16), bias, initial, x, keep)
    (history,) = _launch_kernel("gru_forward", run_block, x, [x], tile_input_count=1)(*inputs)
    return history, (*inputs, history)


def _run_backward(saved: tuple[Array, ...], d_history: Array) -> tuple[Array | None, ...]:
    _, _, initial, x, _, _ = saved
    length, block_count = len(x), len(initial) // TILE

    def run_block(
        tiles_ref: Ref,
        bias_ref: Ref,
        initial_ref: Ref,
        x_ref: Ref,
        keep_ref: Ref,
        history_ref: Ref,
        d_history_ref: Ref,
        d_tiles_ref: Ref,
        d_bias_ref: Ref,
        d_initial_ref: Ref,
        d_x_ref: Ref,
        pipeline: _Pipeline,
        operands: Ref,
        d_gates: Ref,
        ones: Ref,
        produced: Ref,
        consumed: Ref,
    ) -> None:
        def step(
            count: Array,
            d_hidden: Tile,
            x_smem: Ref,
            previous_smem: Ref,
            d_output_smem: Ref,
            keep_smem: Ref,
            d_x_smem: Ref,
        ) -> Tile:
            slot = jax.lax.rem(count, 2)
            pl.when(count >= 2)(lambda: plgpu.barrier_wait(consumed.at[slot]))

            @pl.when(count == length - 1)
            def load_initial_state() -> None:
                previous_smem[...] = _load_rows(initial_ref).astype(jnp.bfloat16)

            d_hidden += _load_tile(d_output_smem).astype(jnp.float32)
            keep = _broadcast_vector(keep_smem, axis=0)
            x, previous = _load_input(x_smem), _load_tile(previous_smem) * keep.astype(jnp.bfloat16)
            operands[slot, 0], operands[slot, 1] = x, previous
            gradients, d_previous = compute_gradients(
                pipeline.compute_gates(x, previous), previous.astype(jnp.float32), d_hidden
            )
            for gate, gradient in enumerate(gradients):
                d_gates[slot, gate] = gradient.astype(jnp.bfloat16)
            plgpu.commit_smem()
            plgpu.barrier_arrive(produced.at[slot])

            d_x, d_recurrent = _sum_products(
                (operand, d_gates.at[slot, gate], _transpose_ref(pipeline.tiles.at[index]))
                for index, (operand, gate) in enumerate(WEIGHT_TILES)
            )
            d_x = jnp.where(_load_tile(x_smem).astype(jnp.float32) > 0, d_x, 0.0)
            d_x_smem[...] = d_x.astype(jnp.bfloat16)
            return (d_previous + d_recurrent) * keep

        @pl.when(jax.lax.axis_index("warpgroups") == 0)
        def propagate_through_time() -> None:
            pipeline.load_weights(tiles_ref, bias_ref)
            inputs = [(x_ref, 0), (history_ref, 1), (d_history_ref, 0), (keep_ref, 0)]
            d_hidden = plgpu.layout_cast(jnp.zeros((TILE, TILE)), WGMMA)
            d_initial_ref[_get_rows()] = pipeline.scan(step, d_hidden, inputs, d_x_ref, True)
            for slot in range(min(length, 2)):
                plgpu.barrier_wait(consumed.at[slot])

        def accumulate(d_tiles: Sequence[Ref], d_bias: Sequence[Ref]) -> None:
            @pl.loop(0, length)
            def add_step(count: Array) -> None:
                slot = jax.lax.rem(count, 2)
                plgpu.barrier_wait(produced.at[slot])
                for total, (operand, gate) in zip(d_tiles, WEIGHT_TILES, strict=True):
                    left = _transpose_ref(operands.at[slot, operand])
                    plgpu.wgmma(total, left, d_gates.at[slot, gate])
                for gate, total in enumerate(d_bias):  # column sums, as a product with ones
                    right = _transpose_ref(ones.at[:MIN_COLUMNS])
                    plgpu.wgmma(total, _transpose_ref(d_gates.at[slot, gate]), right)
                plgpu.wgmma_wait(0)
                plgpu.barrier_arrive(consumed.at[slot])

            for output_ref, totals in ((d_tiles_ref, d_tiles), (d_bias_ref, d_bias)):
                for index, total in enumerate(totals):
                    output_ref[jax.lax.axis_index("blocks"), index] = total[...]

        @pl.when(jax.lax.axis_index("warpgroups") == 1)
        def accumulate_weight_gradients() -> None:
            ones[...] = plgpu.layout_cast(jnp.ones(ones.shape, ones.dtype), WGMMA)
            plgpu.commit_smem()
            sums = [plgpu.ACC((TILE, MIN_COLUMNS)) for _ in Gates._fields]
            pl.run_scoped(accumulate, [plgpu.ACC((TILE, TILE)) for _ in WEIGHT_TILES], sums)

    partial_sums = [
        jax.ShapeDtypeStruct((block_count, *shape), jnp.float32)
        for shape in ((len(WEIGHT_TILES), TILE, TILE), (len(Gates._fields), TILE, MIN_COLUMNS))
    ]
    scratch = [
        _allocate_tiles(2, 2),
        _allocate_tiles(2, len(Gates._fields)),
        _allocate_tiles(),
        plgpu.Barrier(num_barriers=2),
        plgpu.Barrier(num_barriers=2),
    ]
    d_tiles, d_bias, d_initial, d_x = _launch_kernel(
        "gru_backward", run_block, x, [*partial_sums, initial, x], 3, scratch, warpgroup_count=2
    )(*saved, d_history)
    return d_tiles.sum(axis=0), d_bias[..., 0].sum(axis=0), d_initial, d_x, None


_unroll.defvjp(_run_forward, _run_backward)


class _Pipeline:
    """A block's weights and its double-buffered transfers along time.

    `plgpu.emit_pipeline` would do the transfers, but the CPU interpreter cannot run its stores.
    """

    def __init__(self, refs: Sequence[Ref]) -> None:
        self.tiles, self._bias, self._weights_loaded, self._loaded, self._output = refs[:5]
        self._inputs = refs[5:]

    @staticmethod
    def allocate(tile_input_count: int) -> list[Any]:
        """The scratch memory for that many inputs of tiles, followed by one of vectors."""
        return [
            _allocate_tiles(len(WEIGHT_TILES)),
            plgpu.SMEM((len(Gates._fields), TILE), jnp.float32),
            plgpu.Barrier(num_arrivals=2),
            plgpu.Barrier(num_arrivals=tile_input_count + 1, num_barriers=2),
            *(_allocate_tiles(2) for _ in range(1 + tile_input_count)),
            plgpu.SMEM((2, TILE), jnp.float32),
        ]

    def load_weights(self, tiles_ref: Ref, bias_ref: Ref) -> None:
        plgpu.copy_gmem_to_smem(tiles_ref, self.tiles, self._weights_loaded)
        plgpu.copy_gmem_to_smem(bias_ref, self._bias, self._weights_loaded)
        plgpu.barrier_wait(self._weights_loaded)

    def compute_gates(self, *operands: Tile) -> Gates:
        products = _sum_products(
            (gate, operands[operand], self.tiles.at[index])
            for index, (operand, gate) in enumerate(WEIGHT_TILES)
        )
        return Gates._make(
            product + _broadcast_vector(self._bias.at[gate], axis=1)
            for gate, product in enumerate(products)
        )

    def scan(
        self,
        step: Callable[..., Tile],
        carry: Tile,
        inputs: Sequence[tuple[Ref, int]],
        output_ref: Ref,
        reverse: bool,
    ) -> Tile:
        """Run `step(count, carry, *input buffers, output buffer)` for each time step.

        An input is a reference and a delay: the step at time t reads it at max(t - delay, 0).
        """
        length, rows = output_ref.shape[0], _get_rows()

        def get_time(count: Array | int) -> Array | int:
            return length - 1 - count if reverse else count

        def prefetch(count: Array | int) -> None:
            slot = jax.lax.rem(count, 2)
            for (ref, delay), buffer in zip(inputs, self._inputs, strict=True):
                source = ref.at[jnp.maximum(get_time(count) - delay, 0), rows]
                plgpu.copy_gmem_to_smem(source, buffer.at[slot], self._loaded.at[slot])

        def iterate(count: Array, carry: Tile) -> Tile:
            slot = jax.lax.rem(count, 2)
            pl.when(count + 1 < length)(lambda: prefetch(count + 1))
            plgpu.barrier_wait(self._loaded.at[slot])
            plgpu.wait_smem_to_gmem(1, wait_read_only=True)
            carry = step(count, carry, *(ref.at[slot] for ref in (*self._inputs, self._output)))
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(self._output.at[slot], output_ref.at[get_time(count), rows])
            return carry

        prefetch(0)
        carry = jax.lax.fori_loop(0, length, iterate, carry)
        plgpu.wait_smem_to_gmem(0)
        return carry


def _launch_kernel(
    name: str,
    run_block: Callable[..., None],
    x: Array,
    outputs: Sequence[Any],
    tile_input_count: int,
    scratch: Sequence[Any] = (),
    warpgroup_count: int = 1,
) -> Callable[..., Sequence[Array]]:
    """`run_block(*inputs, *outputs, pipeline, *scratch)` for each tile of the rows of `x`."""

    def run(*refs: Ref) -> None:
        run_block(*refs[:-2], _Pipeline(refs[-2]), *refs[-1])

    return plgpu.kernel(
        run,
        out_type=[jax.ShapeDtypeStruct(output.shape, output.dtype) for output in outputs],
        scratch_types=[_Pipeline.allocate(tile_input_count), list(scratch)],
        grid=(x.shape[1] // TILE,),
        grid_names=("blocks",),
        num_threads=warpgroup_count,
        thread_name="warpgroups",
        kernel_name=name,
        # Explicit layouts lower several times faster than inferred ones.
        compiler_params=plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
    )


def _sum_products(terms: Iterable[tuple[int, Tile | Ref, Ref]]) -> list[Tile]:
    """For each index, the sum of left @ right over the terms (index, left, right)."""
    terms = list(terms)

    def multiply(totals: Sequence[Ref]) -> list[Tile]:
        for index, left, right in terms:
            plgpu.wgmma(totals[index], left, right)
        return [total[...] for total in totals]

    return pl.run_scoped(multiply, [plgpu.ACC((TILE, TILE)) for _ in {term[0] for term in terms}])


def _allocate_tiles(*counts: int) -> Any:
    return plgpu.SMEM((*counts, TILE, TILE), jnp.bfloat16, transforms=SWIZZLE)


def _get_rows() -> Any:
    return pl.ds(jax.lax.axis_index("blocks") * TILE, TILE)


def _transpose_ref(ref: Ref) -> Ref:
    return ref.transpose((1, 0))


def _load_rows(ref: Ref) -> Tile:
    return plgpu.load(ref.at[_get_rows()], layout=WGMMA, optimized=False)


def _load_tile(ref: Ref) -> Tile:
    return plgpu.load(ref, layout=WGMMA)


def _load_input(ref: Ref) -> Tile:
    return jnp.maximum(_load_tile(ref), 0)


def _broadcast_vector(ref: Ref, axis: int) -> Tile:
    """The vector in `ref` along `axis` of a tile."""
    vector = plgpu.load(ref, layout=WGMMA.reduce(1 - axis), optimized=False)
    return jax.lax.broadcast_in_dim(vector, (TILE, TILE), (axis,))
