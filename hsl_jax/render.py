"""Render an episode of a trained policy, and figures of its skills. No display is needed.

python -m hsl_jax.render run_dir=runs/hsl out=battle.gif
python -m hsl_jax.render run_dir=runs/hsl out=battle.mp4 seed=2 episode=7
"""

import hsl_jax
from hsl_jax.analysis.formats import escape_unprintable
from hsl_jax.config.load import validate_settings
from hsl_jax.config.overrides import parse_overrides
from hsl_jax.rendering.settings import RenderSettings
from hsl_jax.runtime.command_line import format_key_help, run_command


def main(arguments: list[str]) -> int:
    settings = validate_settings(RenderSettings, parse_overrides(arguments))
    hsl_jax.RunFolder(settings.run_dir).config()  # Rejects a bad run_dir before the slow imports.
    for path in hsl_jax.render_run(**settings.model_dump()):
        print(f"Wrote {escape_unprintable(path)}")
    return 0


if __name__ == "__main__":
    run_command(main, lambda: f"{__doc__}\nKeys:\n{format_key_help(RenderSettings)}")
