"""HSD's settings, action selection and losses."""

from functools import partial
from typing import Annotated

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float, Int, Key, PyTree
from pydantic import Field

from hsl_jax.algorithms.base import Losses, Model, Params
from hsl_jax.algorithms.choice import (
    Interval,
    SkillCount,
    choose_every,
    epsilon_greedy,
    select_by_index,
    split_keys,
)
from hsl_jax.algorithms.hierarchy import Level, Memory, compute_two_level_losses
from hsl_jax.algorithms.hsd.networks import SegmentDecoder
from hsl_jax.algorithms.qmix import init_mixer, make_qmix_mixer
from hsl_jax.algorithms.td import (
    QLearner,
    Utilities,
    add_target_network,
    compute_skill_utilities,
    double_q,
    unroll_with_target,
)
from hsl_jax.config.schema import Config, Width
from hsl_jax.data.batch import Batch
from hsl_jax.envs.base import EnvSpec
from hsl_jax.networks.agent import Hidden, QAgent, features
from hsl_jax.networks.mixers import NoMixer
from hsl_jax.ops.control_flow import tree_where
from hsl_jax.settings import AlgoSettings, Fraction
from hsl_jax.steps import Decision, Inputs, Steps, first_inputs


class HSDSettings(AlgoSettings):
    skills: SkillCount = 8
    """The number of skills."""
    interval: Annotated[Interval, Field(gt=1)] = 10
    """Steps between the selector's decisions: the length of a segment."""
    alpha: Fraction = 0.6
    """Weight of the task's reward in the policy's reward. The decoder's has 1 - alpha."""
    decoder_hidden: Width = 32
    """Width of the decoder's LSTM, in each direction."""


class HSD(QLearner):
    """QMIX picks a skill z_i every k steps, and independent Q-learners act under it.

    selector:  the undiscounted sum of the segment's rewards, with discount gamma
    policy:    alpha r + (1 - alpha) p(z_i | agent i's segment), on a segment's last step
    decoder:   L = -log p(z_i | agent i's segment)
    """

    settings_class = HSDSettings
    supports_sequences, reads_next_obs = True, False

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        assert isinstance(config.algo, HSDSettings)
        self.settings = config.algo
        self.num_skills, self.lookback = self.settings.skills, self.settings.interval - 1
        self.selector, self.policy = QAgent(self.units, self.num_skills), QAgent(self.units)
        self.mixer = make_qmix_mixer(config)
        self.decoder = SegmentDecoder(self.num_skills, self.settings.decoder_hidden)

    def init(self, key: Key[Array, ""]) -> Params:
        keys = jax.random.split(key, 4)
        hidden, inputs = self.init_hidden(1), first_inputs(self.spec)
        skill = jnp.zeros((*hidden.shape[:2], self.num_skills))
        segment = features(first_inputs(self.spec, 2), agent_ids=False)
        main = {
            "selector": self.selector.init(keys[0], hidden, inputs),
            "policy": self.policy.init(keys[1], hidden, inputs, skill),
            "mixer": init_mixer(self.mixer, keys[2], self.spec),
            "decoder": self.decoder.init(keys[3], *segment),
        }
        return {"main": main}

    def initial_memory(self, episode_count: int) -> Memory:
        return Memory.from_hidden(
            {level: self.init_hidden(episode_count) for level in ("selector", "policy")}
        )

    def act(
        self,
        model: Model,
        memory: Memory,
        inputs: Inputs,
        keys: Key[Array, " B"],
        epsilon: Float[Array, ""] | float,
    ) -> tuple[Memory, Decision]:
        params, interval = model.params["main"], self.settings.interval
        skill_keys, action_keys = split_keys(keys)
        hidden, q = self._compute_skill_values(
            params["selector"], memory.hidden["selector"], inputs
        )
        selector_hidden = tree_where(inputs.time % interval == 0, hidden, memory.hidden["selector"])
        skill = choose_every(interval, inputs.time, memory.skill, skill_keys, q, epsilon)
        skill = inputs.unless_forced(skill)
        policy_hidden, q = self._compute_action_values(
            params["policy"], memory.hidden["policy"], inputs, skill
        )
        action = epsilon_greedy(action_keys, q, inputs.available, epsilon)
        return Memory({"selector": selector_hidden, "policy": policy_hidden}, skill), Decision(
            action, skill
        )

    def compute_q_values(
        self, model: Model, memory: Memory, inputs: Inputs, keys: Key[Array, " B"]
    ) -> dict[str, Array]:
        params, hidden = model.params["main"], memory.hidden
        _, skill_q = self._compute_skill_values(params["selector"], hidden["selector"], inputs)
        _, action_q = self._compute_action_values(
            params["policy"], hidden["policy"], inputs, inputs.forced_skill
        )
        return {"action": action_q, "skill": skill_q}

    def losses(self, model: Model, batch: Batch, key: Key[Array, ""]) -> Losses:
        interval, alpha = self.settings.interval, self.settings.alpha
        is_segment_end = batch.valid & (batch.time % interval == interval - 1)
        log_p = self._decode_skills(model.params["main"]["decoder"], batch, is_segment_end)
        intrinsic = jnp.where(is_segment_end[..., None], jnp.exp(stop_gradient(log_p)), 0)
        reward = alpha * batch.reward[..., None] + (1 - alpha) * intrinsic
        policy, selector = self._unroll_policy(model, batch), self._unroll_selector(model, batch)
        td = compute_two_level_losses(
            self,
            model,
            batch,
            Level(policy, reward, NoMixer(), mixer_name=None),
            Level(selector, batch.reward, self.mixer, "mixer", interval, discount_within=False),
        )
        mean_intrinsic = batch.mean(intrinsic.mean(axis=-1), is_segment_end)
        return td._replace(
            terms={**td.terms, "decoder": -batch.mean(log_p.mean(axis=-1), is_segment_end)},
            metrics={**td.metrics, "reward_intrinsic": mean_intrinsic},
        )

    def _compute_skill_values(
        self, weights: PyTree, hidden: Hidden, inputs: Inputs
    ) -> tuple[Hidden, Float[Array, "B N K"]]:
        return self.selector.apply(weights, hidden, inputs)  # type: ignore[return-value]

    def _compute_action_values(
        self, weights: PyTree, hidden: Hidden, inputs: Inputs, skill: Int[Array, "*T B N"] | None
    ) -> tuple[Hidden, Float[Array, "*T B N A"]]:
        one_hot_skill = jax.nn.one_hot(skill, self.num_skills)
        return self.policy.apply(weights, hidden, inputs, one_hot_skill)  # type: ignore[return-value]

    def _decode_skills(
        self, weights: PyTree, batch: Batch, is_segment_end: Bool[Array, "T B"]
    ) -> Float[Array, "T B N"]:
        """log p(z_i | segment) for the segments that end at `is_segment_end`."""

        def compute_log_p(weights: PyTree, last_step: Steps, _: None) -> Float[Array, "B N"]:
            time = last_step.inputs.time + jnp.arange(1 - self.settings.interval, 1)[:, None]
            episode = jnp.broadcast_to(last_step.episode, time.shape)
            segment = batch.steps_at(episode, jnp.maximum(time, 0)).inputs
            log_p = self.decoder.apply(weights, *features(segment, agent_ids=False))
            assert last_step.decision.skill is not None
            return select_by_index(jnp.asarray(log_p), last_step.decision.skill)

        return batch.map(
            compute_log_p,
            weights,
            is_segment_end,
            one_in=self.settings.interval,
            evenly_spaced=True,
        )

    def _unroll_policy(self, model: Model, batch: Batch) -> Utilities:
        return unroll_with_target(
            batch,
            lambda weights, hidden, steps: self._compute_action_values(
                weights, hidden, steps.inputs, steps.decision.skill
            ),
            model.params["main"]["policy"],
            model.target["main"]["policy"],
            batch.memory.hidden["policy"],
            lambda steps, q, target_q: double_q(
                q, target_q, steps.decision.action, steps.inputs.available
            ),
        )

    def _unroll_selector(self, model: Model, batch: Batch) -> Utilities:
        """The selector's GRU steps only when it decides, so only those steps are replayed."""
        params, target = model.params["main"], model.target["main"]
        interval = self.settings.interval

        def forward(weights: PyTree, hidden: Hidden, steps: Steps) -> tuple[Hidden, Array]:
            next_hidden, q = self._compute_skill_values(weights, hidden, steps.inputs)
            return tree_where(steps.holds_skill(interval), hidden, next_hidden), q

        step = add_target_network(
            forward, target["selector"], partial(compute_skill_utilities, interval=interval)
        )
        memory = (batch.memory.hidden["selector"],) * 2
        return batch.unroll_decisions(step, params["selector"], memory, interval)
