# meet.py
import jax
import jax.numpy as jnp

from hsl_jax.envs.base import EnvSpec, Observation, Outcome, SingleEnvironment
from hsl_jax.settings import EnvSettings


class MeetSettings(EnvSettings):
    cells: int = 7


class Meet(SingleEnvironment):
    """Two agents on a line win by reaching the same cell."""

    settings_class = MeetSettings
    spec = EnvSpec(
        num_agents=2, num_actions=3, obs_size=1, state_size=2, max_steps=8, has_wins=True
    )

    def reset_one(self, key):
        cells = jax.random.randint(key, (2,), 0, self.settings.cells)
        return cells, self.look(cells)

    def step_one(self, cells, actions, key):
        cells = jnp.clip(cells + actions - 1, 0, self.settings.cells - 1)
        met, no = cells[0] == cells[1], jnp.bool(False)
        outcome = Outcome(jnp.float32(met), terminated=met, timed_out=no, won=met, dropped=no)
        return cells, self.look(cells), outcome

    def look(self, cells):
        state = cells / self.settings.cells
        return Observation(state[:, None], state, jnp.ones((2, 3), bool), jnp.ones(2, bool))
