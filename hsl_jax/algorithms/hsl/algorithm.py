"""HSL's action selection and losses."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float, Key, PyTree

from hsl_jax.algorithms.base import Losses, Model, Objective, Params
from hsl_jax.algorithms.choice import (
    choose_every,
    epsilon_greedy,
    select_by_index,
    split_keys,
)
from hsl_jax.algorithms.encoder import (
    compute_prediction_errors,
    make_encoder_objective,
)
from hsl_jax.algorithms.hierarchy import Level, Memory, compute_two_level_losses
from hsl_jax.algorithms.hsl.entropy import Entropies, compute_entropies, compute_entropy
from hsl_jax.algorithms.hsl.networks import (
    DotProductSelector,
    SkillAgent,
    SkillSelector,
    SkillValues,
)
from hsl_jax.algorithms.hsl.settings import HSLSettings
from hsl_jax.algorithms.hsl.team import (
    compute_agent_bonus_error,
    compute_agent_weights,
    compute_team_distribution,
)
from hsl_jax.algorithms.qmix import init_mixer, make_qmix_mixer
from hsl_jax.algorithms.td import (
    QLearner,
    Utilities,
    compute_skill_utilities,
    double_q,
    unroll_with_target,
)
from hsl_jax.config.schema import Config
from hsl_jax.data.batch import Batch
from hsl_jax.envs.base import EnvSpec
from hsl_jax.networks.agent import Hidden
from hsl_jax.networks.forward_model import ForwardModel
from hsl_jax.steps import Decision, Inputs, Steps, first_inputs


class StepSummary(NamedTuple):
    """The per-step values that the losses read."""

    policy: Utilities
    selector: Utilities
    entropies: Entropies
    team_entropy: Float[Array, "T B"]
    agent_bonus_error: Float[Array, "T B"] | None


class HSL(QLearner):
    """A selector gives each agent a skill every k steps, and a policy acts under that skill.

    Each level is Q-learned through its own QMIX mixer:

    selector:  r + beta_s E_s H[p(z|s)],  or r + beta_s H[the team's skills]
    policy:    r + beta_m (H[p(z)] + alpha_1 E H[p(a|z,s)] - alpha_2 E H[p(z|a,s)])
    """

    settings_class = HSLSettings
    supports_sequences = True

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        assert isinstance(config.algo, HSLSettings)
        self.settings = config.algo
        self.num_skills = self.settings.skills
        self.agent = SkillAgent(
            self.make_selector(),
            self.settings.skill_scale,
            self.units,
            predicts_bonus=self.settings.selector_bonus == "agent",
        )
        self.mixer = make_qmix_mixer(config)
        self.auto_encoder = ForwardModel(self.num_skills, self.settings.skill_embed, spec.obs_size)

    def make_selector(self) -> nn.Module:
        """A module from histories [..., N, H] and unit embeddings [K, E] to values [..., N, K]."""
        selector_class = DotProductSelector if self.settings.selector == "dot" else SkillSelector
        return selector_class(self.settings.selector_embed)

    def init(self, key: Key[Array, ""]) -> Params:
        keys = jax.random.split(key, 4)
        inputs, memory = first_inputs(self.spec), self.initial_memory(1)
        encoder = self.auto_encoder.init(keys[0], inputs.obs, memory.skill)
        main = {
            "agent": self.agent.init(
                keys[1], memory.hidden, inputs, self.compute_embeddings(encoder)
            ),
            "policy_mixer": init_mixer(self.mixer, keys[2], self.spec),
            "selector_mixer": init_mixer(self.mixer, keys[3], self.spec),
        }
        return {"main": main, "encoder": encoder}

    def initial_memory(self, episode_count: int) -> Memory:
        return Memory.from_hidden(self.init_hidden(episode_count))

    def compute_embeddings(self, encoder: PyTree) -> Float[Array, "K E"]:
        """Each skill's embedding, at unit length."""
        raw = jnp.asarray(self.auto_encoder.apply(encoder, method=ForwardModel.compute_embeddings))
        return raw * jax.lax.rsqrt(jnp.sum(raw**2, axis=-1, keepdims=True) + 1e-12)

    def compute_skill_embeddings(self, model: Model) -> Float[Array, "K E"]:
        """For `Policy.compute_skill_embeddings`."""
        return self.compute_embeddings(model.params["encoder"])

    def act(
        self,
        model: Model,
        memory: Memory,
        inputs: Inputs,
        keys: Key[Array, " B"],
        epsilon: Float[Array, ""] | float,
    ) -> tuple[Memory, Decision]:
        skills = self.compute_embeddings(model.params["encoder"])
        hidden, q = self._compute_values(
            model.params["main"]["agent"], memory.hidden, inputs, skills
        )
        skill_keys, action_keys = split_keys(keys)
        skill = choose_every(
            self.settings.interval,
            inputs.time,
            memory.skill,
            skill_keys,
            self._add_agent_bonus(q),
            jnp.maximum(epsilon, self.settings.random_skill),
        )
        skill = inputs.unless_forced(skill)
        action = epsilon_greedy(
            action_keys, select_by_index(q.policy, skill), inputs.available, epsilon
        )
        return Memory(hidden, skill), Decision(action, skill)

    def compute_q_values(
        self, model: Model, memory: Memory, inputs: Inputs, keys: Key[Array, " B"]
    ) -> dict[str, Array]:
        """The skills' values, and the actions' values under `inputs.forced_skill`."""
        assert inputs.forced_skill is not None
        skills = self.compute_embeddings(model.params["encoder"])
        _, q = self._compute_values(model.params["main"]["agent"], memory.hidden, inputs, skills)
        action_q = select_by_index(q.policy, inputs.forced_skill)
        return {"action": action_q, "skill": self._add_agent_bonus(q)}

    def objectives(self) -> list[Objective]:
        return [
            make_encoder_objective(self, self.settings, self.compute_encoder_losses),
            *super().objectives(),
        ]

    def compute_encoder_losses(self, model: Model, batch: Batch, key: Key[Array, ""]) -> Losses:
        """||error of o'||^2 + lambda_r (error of r)^2 + lambda_d mean_{j != l} cos(e_j, e_l)."""
        encoder, skill_count = model.params["encoder"], self.num_skills
        obs_error, reward_error = compute_prediction_errors(
            batch, self.auto_encoder, encoder, lambda decision: decision.skill
        )
        # For unit vectors, the cosines of all ordered pairs add up to |sum_j e_j|^2 - K.
        cosine_sum = jnp.sum(self.compute_embeddings(encoder).sum(axis=0) ** 2) - skill_count
        terms = {
            "obs_decoder": obs_error,
            "reward_decoder": self.settings.reward_decoder_scale * reward_error,
            "cosine": self.settings.cosine_scale
            * cosine_sum
            / max(skill_count * (skill_count - 1), 1),
        }
        return Losses(terms)

    def losses(self, model: Model, batch: Batch, key: Key[Array, ""]) -> Losses:
        params, target, settings = model.params["main"], model.target["main"], self.settings
        skills = self.compute_embeddings(model.params["encoder"])
        policy, selector, h, team_entropy, agent_bonus_error = unroll_with_target(
            batch,
            lambda weights, hidden, steps: self._compute_values(
                weights, hidden, steps.inputs, skills
            ),
            params["agent"],
            target["agent"],
            batch.memory.hidden,
            self._summarise_steps,
        )
        information = h.skill + settings.alpha_1 * h.action - settings.alpha_2 * h.posterior
        selector_entropy = h.selector if settings.selector_bonus == "policy" else team_entropy
        terms = {}
        if agent_bonus_error is not None:  # that bonus enters each agent's choice directly
            terms["agent_bonus"] = batch.mean(agent_bonus_error)
            selector_entropy = jnp.zeros_like(team_entropy)
        metrics = {f"entropy_{name}": batch.mean(value) for name, value in h._asdict().items()}
        metrics["entropy_team"] = batch.mean(team_entropy)
        metrics["reward_task"] = batch.mean(batch.reward)
        levels = []
        for name, utilities, bonus, interval in (
            ("policy", policy, settings.beta_m * information, 1),
            ("selector", selector, settings.beta_s * selector_entropy, settings.interval),
        ):
            is_decision = batch.time % interval == 0
            baseline = batch.mean(bonus, is_decision) if settings.centre else 0
            bonus = jnp.where(is_decision, bonus - baseline, 0)
            metrics[f"reward_{name}_bonus"] = batch.mean(jnp.abs(bonus), is_decision)
            reward = batch.reward + bonus
            levels.append(Level(utilities, reward, self.mixer, f"{name}_mixer", interval))
        td = compute_two_level_losses(self, model, batch, *levels)
        return td._replace(terms=td.terms | terms, metrics={**td.metrics, **metrics})

    def _add_agent_bonus(self, q: SkillValues) -> Float[Array, "*B N K"]:
        """The values that the selector maximises."""
        return q.selector if q.bonus is None else q.selector + self.settings.beta_s * q.bonus

    def _compute_values(
        self, weights: PyTree, hidden: Hidden, inputs: Inputs, skills: Float[Array, "K E"]
    ) -> tuple[Hidden, SkillValues]:
        return self.agent.apply(weights, hidden, inputs, skills)  # type: ignore[return-value]

    def _summarise_steps(self, steps: Steps, q: SkillValues, target_q: SkillValues) -> StepSummary:
        action, skill = steps.decision
        assert skill is not None
        available, settings = steps.inputs.available, self.settings
        policy = double_q(
            select_by_index(q.policy, skill),
            select_by_index(target_q.policy, skill),
            action,
            available,
        )
        preferences = self._add_agent_bonus(q)
        # The bonus affects the greedy skill but not its value, or TD learning would cancel it.
        selector = compute_skill_utilities(
            steps, preferences, target_q.selector, settings.interval
        )._replace(taken=select_by_index(q.selector, skill))
        # The living agents' histories are the samples of the state s, with equal probability.
        p_state = compute_agent_weights(steps.inputs.alive)
        skill_logits, action_logits = (
            stop_gradient(x) / settings.temperature for x in (preferences, q.policy)
        )
        return StepSummary(
            policy,
            selector,
            compute_entropies(p_state, skill_logits, action_logits, available),
            compute_entropy(compute_team_distribution(steps, self.num_skills)),
            None if q.bonus is None else compute_agent_bonus_error(steps, q.bonus),
        )
