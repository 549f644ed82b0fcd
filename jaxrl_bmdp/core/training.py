"""The training loop, and model selection over random restarts."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl_bmdp._utils.random import derive_keys, make_philox_key
from jaxrl_bmdp._utils.trees import take
from jaxrl_bmdp.core.protocols import PyTree
from jaxrl_bmdp.io.tags import stored

type Loss[P] = Callable[[P, PyTree], Array]


@stored("core.training")
class Training(struct.PyTreeNode):
    """The settings of gradient training. All are static.

    Attributes:
        optimizer: Any optax optimizer.
        steps: The number of gradient steps.
        batch_size: Rows per step, drawn with replacement. With no more rows than that, each step
            uses them all.
        restarts: The number of random starts, of which `fit_with_restarts` keeps the best.
    """

    optimizer: optax.GradientTransformation = struct.field(pytree_node=False)
    steps: int = struct.field(pytree_node=False)
    batch_size: int = struct.field(pytree_node=False)
    restarts: int = struct.field(pytree_node=False, default=1)


def _count_rows(data: PyTree) -> int:
    return jax.tree.leaves(data)[0].shape[0]


def train_parameters[P](
    key: Array,
    loss: Loss[P],
    params: P,
    data: PyTree,
    training: Training,
    *,
    rows: ArrayLike | None = None,
) -> P:
    """Minimises `loss(params, batch)`, a mean over the batch, by gradient steps from `params`.

    Args:
        data: A pytree of arrays with one row per sample.
        rows: For a buffer that is partly filled, the number of leading rows to draw from.
    """
    is_full_batch = rows is None and _count_rows(data) <= training.batch_size
    shape = (training.steps, 0 if is_full_batch else training.batch_size)
    rows = _count_rows(data) if rows is None else rows
    batches = jax.random.randint(make_philox_key(key), shape, 0, rows, jnp.int32)

    def apply_update(carry: tuple[P, PyTree], batch: Array) -> tuple[tuple[P, PyTree], None]:
        params, optimizer_state = carry
        gradient = jax.grad(loss)(params, data if is_full_batch else take(data, batch))
        updates, optimizer_state = training.optimizer.update(gradient, optimizer_state, params)
        return (optax.apply_updates(params, updates), optimizer_state), None

    return jax.lax.scan(apply_update, (params, training.optimizer.init(params)), batches)[0][0]


def count_training_rows(row_count: int) -> int:
    """The number of leading rows that `split_held_out` assigns to training."""
    return row_count - max(1, row_count // 5)


def split_held_out[P](data: P) -> tuple[P, P]:
    """Splits rows into the first four fifths, for training, and the rest, for validation."""
    boundary = count_training_rows(_count_rows(data))
    training_rows = jax.tree.map(lambda leaf: leaf[:boundary], data)
    return training_rows, jax.tree.map(lambda leaf: leaf[boundary:], data)


def fit_with_restarts[P](
    key: Array, loss: Loss[P], init: Callable[[Array], P], data: PyTree, training: Training
) -> tuple[P, Array]:
    """Trains from `training.restarts` random starts, and keeps the best on a held-out fifth.

    The rows of `data` must be in random order. A single start needs no choice, so it trains and
    is evaluated on all rows.

    Returns:
        The parameters and their loss, which is infinite if every start diverged.
    """
    training_rows, validation_rows = split_held_out(data) if training.restarts > 1 else (data, data)
    init_key, batch_key = derive_keys(key, 0, (2,))

    def train_from_start(key: Array) -> tuple[P, Array]:
        # Starts share their batches, so that vmap makes one wide product of their first layers.
        params = train_parameters(batch_key, loss, init(key), training_rows, training)
        return params, jnp.nan_to_num(loss(params, validation_rows), nan=jnp.inf, posinf=jnp.inf)

    if training.restarts == 1:
        return train_from_start(init_key)
    params, losses = jax.vmap(train_from_start)(derive_keys(init_key, 0, (training.restarts,)))
    return take(params, jnp.argmin(losses)), losses.min()
