"""CDS's settings, action selection and losses."""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float, Key, PyTree
from pydantic import NonNegativeFloat, PositiveFloat

from hsl_jax.algorithms.base import Losses, Model, Objective, Params, Progress
from hsl_jax.algorithms.cds.networks import HeadValues, IndividualAgent, Predictor
from hsl_jax.algorithms.choice import Interval
from hsl_jax.algorithms.qmix import QMIX
from hsl_jax.algorithms.qplex import QPLEX, QPLEXSettings
from hsl_jax.algorithms.td import QLearner, unroll_with_target
from hsl_jax.config.schema import Config, Width
from hsl_jax.data.batch import Batch
from hsl_jax.envs.base import EnvSpec
from hsl_jax.networks.agent import Hidden
from hsl_jax.steps import Decision, Inputs, Steps, first_inputs


class CDSSettings(QPLEXSettings):
    mixer: Literal["qplex", "qmix"] = "qplex"
    """The mixer. `qmix` ignores the keys that CDS shares with QPLEX."""
    beta: float = 0.01
    """Weight of the diversity reward."""
    beta_1: float = 2.0
    """Weight, within that reward, of the terms that are conditioned on the agent's identity."""
    beta_2: float = 1.0
    """Weight, within that reward, of the actions' diversity."""
    l1_scale: NonNegativeFloat = 0.1
    """Weight of the L1 loss on the values from each agent's own head."""
    fade_start: NonNegativeFloat | None = None
    """The environment step at which the diversity reward starts to decay; never by default."""
    fade_steps: PositiveFloat = 200_000
    """Environment steps over which the diversity reward decays linearly to zero."""
    predictor_hidden: Width = 128
    """Width of the networks that predict the next observation."""
    predictor_lr: NonNegativeFloat = 1e-3
    """The predictors' learning rate, with Adam."""
    predictor_stride: Interval = 1
    """The predictors train on every n-th step of a batch."""


def compute_action_diversity(
    q: Float[Array, "*B N A"],
    cross_agent_q: Float[Array, "*B N N A"],
    beta_1: Float[Array, ""] | float,
) -> Float[Array, "*B N"]:
    """KL(softmax(beta_1 Q_i) || mean_j softmax(Q_j)), with every head j on agent i's history."""
    log_policy = jax.nn.log_softmax(beta_1 * q)
    marginal = jnp.maximum(jax.nn.softmax(cross_agent_q).mean(axis=-2), 1e-30)
    return jnp.sum(jnp.exp(log_policy) * (log_policy - jnp.log(marginal)), axis=-1)


class CDS(QLearner):
    """A Q-learner with a sparse head for each agent, rewarded for identifiable behaviour:

    r + beta mean_i (e_i - beta_1 e_i^id + beta_2 KL_i),

    where e and e^id are the squared errors of predicting o_i' without and with the identity.
    """

    settings_class = CDSSettings
    supports_sequences = True

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        assert isinstance(config.algo, CDSSettings)
        self.settings = config.algo
        self.learner = {"qplex": QPLEX, "qmix": QMIX}[self.settings.mixer](config, spec)
        self.agent = IndividualAgent(
            spec.num_agents, spec.num_actions, config.network.hidden, self.units
        )
        self.learner.agent = self.agent
        self.predictors = {
            "blind_predictor": Predictor(False, self.settings.predictor_hidden),
            "informed_predictor": Predictor(True, self.settings.predictor_hidden),
        }

    def init(self, key: Key[Array, ""]) -> Params:
        main_key, *keys = jax.random.split(key, 3)
        inputs = first_inputs(self.spec)
        predictor_inputs = (self.init_hidden(1), inputs.obs, jnp.zeros(inputs.available.shape))
        return self.learner.init(main_key) | {
            name: predictor.init(key, *predictor_inputs)
            for (name, predictor), key in zip(self.predictors.items(), keys, strict=True)
        }

    def init_extras(self) -> Float[Array, ""]:
        """The diversity reward's multiplier, which decays from 1 after `fade_start`."""
        return jnp.float32(1)

    def after_updates(
        self, model: Model, before: Progress, now: Progress, key: Key[Array, ""]
    ) -> Model:
        if self.settings.fade_start is None:
            return model
        elapsed_fraction = (now.env_steps - self.settings.fade_start) / self.settings.fade_steps
        return model._replace(extras=1 - jnp.clip(elapsed_fraction, 0, 1))

    def act(
        self,
        model: Model,
        memory: Hidden,
        inputs: Inputs,
        keys: Key[Array, " B"],
        epsilon: Float[Array, ""] | float,
    ) -> tuple[Hidden, Decision]:
        return self.learner.act(model, memory, inputs, keys, epsilon)

    def compute_q_values(
        self, model: Model, memory: Hidden, inputs: Inputs, keys: Key[Array, " B"]
    ) -> dict[str, Array]:
        return self.learner.compute_q_values(model, memory, inputs, keys)

    def objectives(self) -> list[Objective]:
        """One step trains all three groups, as the predictors reuse the Q-learner's GRU states."""
        import optax  # deferred, as in `Algorithm.optimizer`

        adam = optax.chain(optax.clip_by_global_norm(1), optax.adam(self.settings.predictor_lr))
        optimizers = {"main": self.optimizer()} | dict.fromkeys(self.predictors, adam)
        return [Objective(self.losses, optimizers)]

    def losses(self, model: Model, batch: Batch, key: Key[Array, ""]) -> Losses:
        settings = self.settings

        def forward(weights: PyTree, hidden: Hidden, steps: Steps) -> tuple[Hidden, PyTree]:
            return self.agent.apply(
                weights, hidden, steps.inputs, method=IndividualAgent.compute_head_values
            )

        params, target = model.params["main"]["agent"], model.target["main"]["agent"]
        utilities, l1, diversity, previous_history = unroll_with_target(
            batch,
            forward,
            params,
            target,
            batch.memory,
            partial(self._summarise_steps, model.target),
        )
        bonus = settings.beta * model.extras * diversity
        compute_weights = partial(self.compute_td_weights, model, batch)
        td = self.learner.compute_td(
            model, batch, utilities, batch.reward + bonus, compute_weights=compute_weights
        )

        stride = settings.predictor_stride
        is_sampled = batch.sample_steps(key, stride)
        predictors = {name: model.params[name] for name in self.predictors}
        errors = batch.map(
            self._compute_prediction_errors,
            predictors,
            is_sampled,
            stop_gradient(previous_history),
            stride,
            evenly_spaced=True,
        )
        return Losses(
            {"td": td.loss, "l1": settings.l1_scale * batch.mean(l1), **td.penalties}
            | {name: batch.mean(error, is_sampled) for name, error in errors.items()},
            {"q_value": td.mean_value, "reward_diversity": batch.mean(bonus)},
            td.episode_errors,
        )

    def _summarise_steps(
        self, target: Params, steps: Steps, online: HeadValues, target_output: HeadValues
    ) -> PyTree:
        settings, detached = self.settings, stop_gradient(online)
        errors = self._compute_prediction_errors(target, steps, detached.previous_history)
        diversity = (
            errors["blind_predictor"]
            - settings.beta_1 * errors["informed_predictor"]
            + settings.beta_2
            * compute_action_diversity(detached.q, detached.cross_agent_q, settings.beta_1).mean(-1)
        )
        l1 = jnp.abs(online.individual_q).mean(axis=(-2, -1))
        return (
            self.learner.compute_utilities(steps, online.q, target_output.q),
            l1,
            diversity,
            detached.previous_history,
        )

    def _compute_prediction_errors(
        self, weights: Params, steps: Steps, previous_history: Float[Array, "*B N H"]
    ) -> dict[str, Float[Array, "*B"]]:
        """Each predictor's mean_i ||o_i' - prediction||^2."""
        action = jax.nn.one_hot(steps.decision.action, self.spec.num_actions)
        errors = {}
        for name, predictor in self.predictors.items():
            predicted = predictor.apply(
                weights[name], stop_gradient(previous_history), steps.inputs.obs, action
            )
            error = steps.next_obs - jnp.asarray(predicted)
            errors[name] = jnp.sum(error**2, axis=-1).mean(axis=-1)
        return errors
