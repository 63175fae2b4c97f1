"""An on-policy algorithm plugs into the loop with a learner of its own, in both modes."""

import jax
import jax.numpy as jnp
import pytest

from hsl_jax import RunFolder, run_training
from hsl_jax.algorithms.base import Algorithm, Losses
from hsl_jax.algorithms.choice import masked_argmax, select_by_index
from hsl_jax.data.replay import ReplayBuffer
from hsl_jax.networks.agent import features
from hsl_jax.networks.layers import Linear
from hsl_jax.ops.control_flow import tree_where
from hsl_jax.steps import Decision, first_inputs
from hsl_jax.training.learner import Learner
from tests.support import make_small_config


class OnPolicyLearner(Learner):
    def learn(self, state, replay, rollout):
        slots = jnp.arange(self.config.num_envs)
        batch = self.collector.make_batch(ReplayBuffer(rollout.trajectories), slots)
        updated, _ = self.apply_objective(state, self.algorithm.objectives()[0], batch, None)
        progress = state.progress._replace(updates=state.progress.updates + 1)
        return tree_where(rollout.keep.any(), updated._replace(progress=progress), state), replay


class Reinforce(Algorithm):
    """Samples while training, stores the log-probabilities, and evaluates greedily."""

    learner_class = f"{__name__}.OnPolicyLearner"
    supports_sequences = True

    def init(self, key):
        inputs = features(first_inputs(self.spec))
        return {"main": Linear(self.spec.num_actions).init(key, *inputs)}

    def compute_log_policy(self, weights, inputs):
        return jax.nn.log_softmax(Linear(self.spec.num_actions).apply(weights, *features(inputs)))

    def act(self, model, memory, inputs, keys, epsilon):
        return memory, Decision(
            masked_argmax(self.compute_log_policy(model.params["main"], inputs))
        )

    def act_for_training(self, model, memory, inputs, keys, epsilon):
        log_policy = self.compute_log_policy(model.params["main"], inputs)
        action = jax.vmap(jax.random.categorical)(keys, log_policy)
        return memory, Decision(action), select_by_index(log_policy, action)

    def allocate_step_extras(self, episodes):
        return jnp.zeros((episodes, self.spec.num_agents))

    def losses(self, model, batch, key):
        def compute_ratio(weights, steps, _):
            log_policy = self.compute_log_policy(weights, steps.inputs)
            return jnp.exp(
                jnp.sum(select_by_index(log_policy, steps.decision.action) - steps.extras, -1)
            )

        ratio = batch.map(compute_ratio, model.params["main"], batch.valid)
        advantage = batch.reward - batch.mean(batch.reward)
        metrics = {"ratio_error": batch.mean(jnp.abs(ratio - 1))}
        return Losses({"policy": -batch.mean(ratio * advantage)}, metrics)


@pytest.mark.parametrize("sequence_length", [None, 5])
def test_an_on_policy_algorithm_learns_and_resumes(sequence_length, tmp_path):
    for total_steps in (1000, 3000):
        config = make_small_config(
            "Roles",
            f"algo={__name__}.Reinforce",
            "lr=0.03",
            "eval.interval=1000",
            total_steps=total_steps,
            sequence_length=sequence_length,
            run_dir=tmp_path,
        )
        summary = run_training(config)
    assert summary["win_rate"] == 1
    rows = RunFolder(tmp_path).metrics()[1:]
    assert [row["ratio_error"] for row in rows] == pytest.approx([0, 0, 0], abs=1e-5)
    assert rows[0]["train_win_rate"] < 0.5
