# guess.py
from hsl_jax.envs.host.bridge import HostEnvironment


class Guess(HostEnvironment):
    simulator = "guess_simulator.Guess"
