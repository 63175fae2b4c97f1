"""Features that need an optional package."""

import importlib.util

from hsl_jax.errors import UserError


def require_extra(module: str, extra: str, feature: str) -> None:
    """Raises a UserError about `feature` unless `module` is installed. Does not import it."""
    spec = importlib.util.find_spec(module)
    # A directory such as ./wandb/ is found as a namespace package, which has no origin.
    if spec is None or spec.origin is None:
        raise UserError(f"{feature} needs the '{extra}' extra: pip install 'hsl_jax[{extra}]'")
