"""RODE's settings, action selection and losses."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key, PyTree
from pydantic import Field, NonNegativeInt

from hsl_jax.algorithms.base import Losses, Model, Objective, Params, Progress
from hsl_jax.algorithms.choice import (
    Interval,
    SkillCount,
    apply_exploration,
    choose_every,
    masked_argmax,
    select_by_index,
    split_keys,
)
from hsl_jax.algorithms.encoder import (
    EncoderSettings,
    compute_prediction_errors,
    make_encoder_objective,
)
from hsl_jax.algorithms.hierarchy import Level, Memory, compute_two_level_losses
from hsl_jax.algorithms.qmix import init_mixer, make_qmix_mixer
from hsl_jax.algorithms.rode.clustering import build_action_spaces, compute_centroids, fit_k_means
from hsl_jax.algorithms.rode.networks import RoleAgent, RoleQueries
from hsl_jax.algorithms.td import (
    QLearner,
    Utilities,
    compute_skill_utilities,
    double_q,
    unroll_with_target,
)
from hsl_jax.config.schema import Config, Width
from hsl_jax.data.batch import Batch
from hsl_jax.envs.base import EnvSpec
from hsl_jax.errors import UserError
from hsl_jax.networks.agent import Hidden
from hsl_jax.networks.forward_model import ForwardModel
from hsl_jax.ops.control_flow import cond_over_seeds
from hsl_jax.ops.precision import matmul
from hsl_jax.steps import Decision, Inputs, Steps, first_inputs


class RODESettings(EncoderSettings):
    stored_defaults: ClassVar = {"role_fallback": False, "restrict_targets": False}

    clusters: SkillCount = 5
    """Number of action clusters, which is the maximum number of roles."""
    interval: Interval = 5
    """Steps between the selector's decisions."""
    action_embed: Width = 20
    """Size of an action's embedding."""
    # Omitted while empty, so that it changes the run name only where it changes the roles.
    idle_actions: tuple[NonNegativeInt, ...] = Field((), exclude_if=lambda actions: not actions)
    """Actions, such as no-op and stop, that do not count towards a cluster's size."""
    role_fallback: bool = False
    """A role allows every action on steps where none of its non-basic actions is available."""
    restrict_targets: bool = False
    """The TD target maximises over the actions that the role allows, not all available ones."""


class Roles(NamedTuple):
    """The result of clustering. `spaces` masks each role's actions."""

    actions: Float[Array, "A E"]
    """Each action's embedding, z_a."""
    spaces: Bool[Array, "K A"]
    in_use: Bool[Array, " K"]

    def compute_role_values(self, queries: RoleQueries) -> Float[Array, "*B N K"]:
        """Q^s_i(j) = selector query . the mean z_a of role j."""
        return matmul(queries.selector, compute_centroids(self.spaces, self.actions).T)

    def compute_action_values(
        self, queries: RoleQueries, role: Int[Array, "*B N"]
    ) -> Float[Array, "*B N A"]:
        """Q_i(a) = the query of agent i's role . z_a, plus the score of a's target."""
        return matmul(select_by_index(queries.policy, role), self.actions.T) + queries.target_scores


class RODE(QLearner):
    """Roles are clusters of actions with similar effects. A selector assigns them every k steps.

    Each level is Q-learned through its own QMIX mixer. The selector's reward is the undiscounted
    sum over its k steps, and its discount is gamma.
    """

    settings_class = RODESettings
    supports_sequences = True

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        assert isinstance(config.algo, RODESettings)
        self.settings = config.algo
        if any(action >= spec.num_actions for action in self.settings.idle_actions):
            raise UserError(
                f"algo.idle_actions={list(self.settings.idle_actions)} must be less than the "
                f"environment's action count, {spec.num_actions}."
            )
        self.num_skills = self.settings.clusters
        self.agent = RoleAgent(self.num_skills, self.settings.action_embed, self.units)
        self.mixer = make_qmix_mixer(config)
        self.auto_encoder = ForwardModel(
            spec.num_actions, self.settings.action_embed, spec.obs_size
        )

    def init(self, key: Key[Array, ""]) -> Params:
        agent_key, policy_key, selector_key, encoder_key = jax.random.split(key, 4)
        inputs = first_inputs(self.spec)
        return {
            "main": {
                "agent": self.agent.init(agent_key, self._init_hidden_pair(1), inputs),
                "policy_mixer": init_mixer(self.mixer, policy_key, self.spec),
                "selector_mixer": init_mixer(self.mixer, selector_key, self.spec),
            },
            "encoder": self.auto_encoder.init(encoder_key, inputs.obs, inputs.last_action),
        }

    def init_extras(self) -> Roles:
        """Until clustering, every role is unrestricted and all embeddings are equal."""
        role_count, action_count = self.num_skills, self.spec.num_actions
        return Roles(
            jnp.ones((action_count, self.settings.action_embed)),
            jnp.ones((role_count, action_count), bool),
            jnp.ones(role_count, bool),
        )

    def initial_memory(self, episode_count: int) -> Memory:
        return Memory.from_hidden(self._init_hidden_pair(episode_count))

    def epsilon(self, env_steps: Int[Array, ""]) -> Float[Array, ""]:
        """The anneal starts at clustering. Before it, all Q-values are equal."""
        return super().epsilon(jnp.maximum(env_steps - self.settings.encoder_steps, 0))

    def act(
        self,
        model: Model,
        memory: Memory,
        inputs: Inputs,
        keys: Key[Array, " B"],
        epsilon: Float[Array, ""] | float,
    ) -> tuple[Memory, Decision]:
        roles: Roles = model.extras
        hidden, queries = self._compute_queries(
            model.params["main"]["agent"], memory.hidden, inputs
        )
        role_keys, action_keys = split_keys(keys)
        role_q, interval = roles.compute_role_values(queries), self.settings.interval
        role = choose_every(
            interval, inputs.time, memory.skill, role_keys, role_q, epsilon, roles.in_use
        )
        role = inputs.unless_forced(role)
        allowed = self._get_allowed_actions(roles.spaces[role], inputs.available)
        best = masked_argmax(roles.compute_action_values(queries, role), allowed)
        action = apply_exploration(action_keys, best, inputs.available, epsilon)
        return Memory(hidden, role), Decision(action, role)

    def compute_q_values(
        self, model: Model, memory: Memory, inputs: Inputs, keys: Key[Array, " B"]
    ) -> dict[str, Array]:
        roles: Roles = model.extras
        _, queries = self._compute_queries(model.params["main"]["agent"], memory.hidden, inputs)
        action_q = roles.compute_action_values(queries, inputs.unless_forced(memory.skill))
        return {"action": action_q, "skill": roles.compute_role_values(queries)}

    def compute_skill_embeddings(self, model: Model) -> Float[Array, "K E"]:
        """The mean embedding of each role's actions."""
        return compute_centroids(model.extras.spaces, model.extras.actions)

    def objectives(self) -> list[Objective]:
        return [
            make_encoder_objective(self, self.settings, self.compute_encoder_losses),
            *super().objectives(),
        ]

    def compute_encoder_losses(self, model: Model, batch: Batch, key: Key[Array, ""]) -> Losses:
        """||error of o'|| + lambda_r (error of r)^2."""
        obs_error, reward_error = compute_prediction_errors(
            batch,
            self.auto_encoder,
            model.params["encoder"],
            lambda decision: decision.action,
            squared_norm=False,
        )
        reward_loss = self.settings.reward_decoder_scale * reward_error
        return Losses({"obs_decoder": obs_error, "reward_decoder": reward_loss})

    def after_updates(
        self, model: Model, before: Progress, now: Progress, key: Key[Array, ""]
    ) -> Model:
        """Forms the roles once, when `encoder_steps` is passed."""

        def form_roles(model: Model) -> Model:
            encoder, cluster_count = model.params["encoder"], self.num_skills
            actions = jnp.asarray(
                self.auto_encoder.apply(encoder, method=ForwardModel.compute_embeddings)
            )
            basic, idle = self.spec.basic_actions, self.settings.idle_actions
            spaces = build_action_spaces(
                fit_k_means(key, actions, cluster_count), cluster_count, basic, idle
            )
            return Model(model.params, model.params, Roles(actions, *spaces))

        freeze_step = self.settings.encoder_steps
        return cond_over_seeds(
            (before.env_steps <= freeze_step) & (freeze_step < now.env_steps), form_roles, model
        )

    def losses(self, model: Model, batch: Batch, key: Key[Array, ""]) -> Losses:
        params, target = model.params["main"], model.target["main"]
        roles: Roles = model.extras

        def summarise_steps(
            steps: Steps, online: RoleQueries, target_output: RoleQueries
        ) -> list[Utilities]:
            action, role = steps.decision
            assert role is not None
            q, target_q = (
                roles.compute_action_values(online, role),
                roles.compute_action_values(target_output, role),
            )
            role_values = (
                roles.compute_role_values(online),
                roles.compute_role_values(target_output),
            )
            allowed = steps.inputs.available
            if self.settings.restrict_targets:
                allowed = self._get_allowed_actions(roles.spaces[role], allowed)
            return [
                double_q(q, target_q, action, allowed),
                compute_skill_utilities(steps, *role_values, self.settings.interval, roles.in_use),
            ]

        policy, selector = unroll_with_target(
            batch,
            lambda weights, hidden, steps: self._compute_queries(weights, hidden, steps.inputs),
            params["agent"],
            target["agent"],
            batch.memory.hidden,
            summarise_steps,
        )
        reward, mixer, interval = batch.reward, self.mixer, self.settings.interval
        td = compute_two_level_losses(
            self,
            model,
            batch,
            Level(policy, reward, mixer, "policy_mixer"),
            Level(selector, reward, mixer, "selector_mixer", interval, discount_within=False),
        )
        metrics = {
            "roles": roles.in_use.sum(),
            "role_size": roles.spaces.sum(axis=-1).mean(where=roles.in_use),
        }
        return td._replace(metrics={**td.metrics, **metrics})

    def _get_allowed_actions(
        self, space: Bool[Array, "*B A"], available: Bool[Array, "*B A"]
    ) -> Bool[Array, "*B A"]:
        """The available actions in a role's `space`, or all of them if the role does not apply."""
        required = space
        if self.settings.role_fallback:
            non_basic = space & ~np.isin(np.arange(space.shape[-1]), self.spec.basic_actions)
            required = jnp.where(non_basic.any(axis=-1, keepdims=True), non_basic, space)
        applies = jnp.any(required & available, axis=-1, keepdims=True)
        return available & (space | ~applies)

    def _init_hidden_pair(self, episode_count: int) -> tuple[Hidden, Hidden]:
        return self.init_hidden(episode_count), self.init_hidden(episode_count)

    def _compute_queries(
        self, weights: PyTree, hidden: tuple[Hidden, Hidden], inputs: Inputs
    ) -> tuple[tuple[Hidden, Hidden], RoleQueries]:
        return self.agent.apply(weights, hidden, inputs)  # type: ignore[return-value]
