"""The interface between the trainer and an algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from hsl_jax.config.schema import Config
from hsl_jax.data.batch import Batch
from hsl_jax.envs.base import EnvSpec
from hsl_jax.errors import UserError
from hsl_jax.networks.units import UnitSets
from hsl_jax.settings import AlgoSettings
from hsl_jax.steps import Decision, Inputs

if TYPE_CHECKING:
    import optax

type Params = dict[str, PyTree]
"""Weights by group. Each group has an optimiser of its own."""
type Scalars = dict[str, Float[Array, ""]]


class Model(NamedTuple):
    """The learned state of one seed."""

    params: Params
    target: Params
    extras: PyTree
    """State that no gradient trains, such as RODE's roles."""


class Progress(NamedTuple):
    """The training counters of one seed."""

    env_steps: Int[Array, ""]
    episodes: Int[Array, ""]
    updates: Int[Array, ""]


class Losses(NamedTuple):
    terms: Scalars
    """Weighted losses. Their sum is minimised, and each is logged as `loss_<name>`."""
    metrics: Mapping[str, Float[Array, ""]] = {}
    episode_errors: Float[Array, " episodes"] | None = None
    """Each trajectory's error, for prioritised replay. If None, sampling stays uniform."""


class Objective(NamedTuple):
    """One gradient step of an update."""

    losses: Callable[[Model, Batch, Key[Array, ""]], Losses]
    optimizers: Mapping[str, optax.GradientTransformation]
    """The groups of `Model.params` that this step trains, each with its optimiser."""
    active: Callable[[Progress], Bool[Array, ""]] | None = None
    """Whether the step runs; always by default. An inactive step is not computed."""


class Algorithm(ABC):
    """Pure functions for one seed. The float keys of `config` are tracers during training."""

    settings_class: ClassVar[type[AlgoSettings]] = AlgoSettings
    learner_class: ClassVar[str] = "hsl_jax.training.off_policy.OffPolicyLearner"
    """The import path of the `Learner` that turns rollouts into updates."""
    supports_sequences: ClassVar[bool] = False
    """The losses start from `batch.memory`, so a row may start inside an episode."""
    reads_next_obs: ClassVar[bool] = True
    """If False, sequences omit the observation after a terminal step, which saves a position."""
    adam_epsilon: ClassVar[float] = 1e-8
    lookback: int = 0
    """How many steps before a sequence's first the losses read through `batch.steps_at`."""
    num_skills: int = 0
    """If not 0, every Decision names each agent's skill or role."""

    def __init_subclass__(cls, **options: Any) -> None:
        # A method or a mixin may change the losses, which invalidates the flags that describe them.
        super().__init_subclass__(**options)
        methods = {name for name, value in vars(cls).items() if hasattr(value, "__get__")}
        if len(cls.__bases__) > 1 or methods - {"__annotate_func__"}:
            for name in ("supports_sequences", "reads_next_obs"):
                setattr(cls, name, vars(cls).get(name, getattr(Algorithm, name)))

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        self.config = config
        self.spec = spec
        width = config.network.unit_embed
        if width and spec.units is None:
            raise UserError(
                f"network.unit_embed={width} requires EnvSpec.units, which is None for "
                f"env={config.env.name}. Set network.unit_embed=0."
            )
        self.units = UnitSets(spec.units, width) if spec.units and width else None

    @abstractmethod
    def init(self, key: Key[Array, ""]) -> Params:
        """Randomly initialised weights."""

    @abstractmethod
    def act(
        self,
        model: Model,
        memory: PyTree,
        inputs: Inputs,
        keys: Key[Array, " B"],
        epsilon: Float[Array, ""] | float,
    ) -> tuple[PyTree, Decision]:
        """One step of B episodes. It must not read `model.target`, which policies do not store."""

    @abstractmethod
    def losses(self, model: Model, batch: Batch, key: Key[Array, ""]) -> Losses:
        """The losses that train the group `main`."""

    def act_for_training(
        self,
        model: Model,
        memory: PyTree,
        inputs: Inputs,
        keys: Key[Array, " B"],
        epsilon: Float[Array, ""] | float,
    ) -> tuple[PyTree, Decision, PyTree]:
        """Replaces `act` during collection. The third result, such as log-probabilities, is stored
        and passed to the losses as `steps.extras`."""
        return *self.act(model, memory, inputs._replace(state=None), keys, epsilon), None

    def allocate_step_extras(self, episode_count: int) -> PyTree:
        """Zeros in the shape of `act_for_training`'s third result."""
        return None

    def init_extras(self) -> PyTree:
        """The initial value of `Model.extras`."""
        return None

    def initial_memory(self, episode_count: int) -> PyTree:
        """The recurrent state of `act` at the start of an episode."""
        return self.init_hidden(episode_count)

    def objectives(self) -> list[Objective]:
        """The gradient steps of one update, in order. All see the same batch."""
        return [Objective(self.losses, {"main": self.optimizer()})]

    def after_updates(
        self, model: Model, before: Progress, now: Progress, key: Key[Array, ""]
    ) -> Model:
        """Runs after each rollout's updates, for example to end a training phase."""
        return model

    def epsilon(self, env_steps: Int[Array, ""]) -> Float[Array, ""]:
        """The linear exploration schedule."""
        schedule = self.config.epsilon
        fraction = jnp.minimum(env_steps / schedule.anneal_steps, 1)
        return schedule.start + fraction * (schedule.end - schedule.start)

    def compute_lr_scale(self, env_steps: Int[Array, ""]) -> Float[Array, ""] | float:
        """The learning-rate schedule: a factor on the step of every optimiser."""
        decay = self.config.lr_decay
        if decay.steps is None:
            return 1.0
        return 1 + jnp.minimum(env_steps / decay.steps, 1) * (decay.final_scale - 1)

    def init_hidden(self, episode_count: int) -> Float[Array, "B N H"]:
        """A zero GRU state for every agent."""
        return jnp.zeros((episode_count, self.spec.num_agents, self.config.network.hidden))

    def optimizer(self, lr_scale: float = 1) -> optax.GradientTransformation:
        """The configured optimiser, after clipping by global norm."""
        import optax  # deferred: config validation imports this module, and optax is slow to load

        config = self.config
        lr = config.lr * lr_scale
        update_rule = {
            "adam": optax.adam(lr, eps=self.adam_epsilon),
            "radam": optax.radam(lr, eps=self.adam_epsilon),
            "rmsprop": optax.rmsprop(lr, decay=0.99, eps=1e-5, eps_in_sqrt=False),
        }[config.optimizer]
        return optax.chain(optax.clip_by_global_norm(config.max_grad_norm), update_rule)
