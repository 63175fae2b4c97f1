"""Inheritance of the flags that describe an algorithm's losses."""

import pytest

from hsl_jax.algorithms.qmix import QMIX
from hsl_jax.networks.mixers import SumMixer


class MixerMixin:
    @property
    def mixer(self):
        return SumMixer()


class Unchanged(QMIX):
    lookback: int = 0


class WithMethod(QMIX):
    def losses(self, model, batch, key):
        return super().losses(model, batch, key)


class WithMixin(MixerMixin, QMIX):
    pass


@pytest.mark.parametrize(
    ("subclass", "inherits"), [(Unchanged, True), (WithMethod, False), (WithMixin, False)]
)
def test_subclass_inherits_flags_only_without_new_methods(subclass, inherits):
    assert (subclass.supports_sequences, subclass.reads_next_obs) == (inherits, not inherits)
