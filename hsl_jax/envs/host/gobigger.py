"""The settings and the `Environment` class of GoBigger."""

from functools import cached_property

import numpy as np
from jaxtyping import Float

from hsl_jax.envs.gobigger.settings import MatchSettings
from hsl_jax.envs.gobigger.task import make_state_scale
from hsl_jax.envs.host.bridge import HostEnvironment, HostSettings, require_module


class GoBiggerSettings(MatchSettings, HostSettings):
    pass


class GoBigger(HostEnvironment):
    settings_class = GoBiggerSettings
    simulator = "hsl_jax.envs.host.simulators.gobigger.GoBiggerSimulator"

    def __init__(self, settings: GoBiggerSettings) -> None:
        super().__init__(settings)
        require_module("gobigger", "GoBigger", "python -m hsl_jax.envs.host.install gobigger")

    @cached_property
    def state_scale(self) -> Float[np.ndarray, " S"]:  # type: ignore[override]
        return make_state_scale(self.spec)
