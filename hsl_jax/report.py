"""Write learning curves, statistics and tables on any set of runs.

python -m hsl_jax.report 'runs=[runs/hsl,runs/qmix]' out=report
python -m hsl_jax.report runs=runs/grid top=5
python -m hsl_jax.report runs=runs metric=loss_policy 'labels={hsl:Ours}'
"""

from contextlib import suppress
from pathlib import Path

import yaml

from hsl_jax.analysis.formats import escape_unprintable, format_table
from hsl_jax.analysis.settings import ReportSettings
from hsl_jax.config.load import validate_settings
from hsl_jax.config.overrides import parse_overrides
from hsl_jax.errors import UserError
from hsl_jax.runtime.command_line import format_key_help, run_command

MAX_PRINTED_ROWS = 40


def main(arguments: list[str]) -> int:
    # Paths and method names may contain characters that are syntax in other overrides.
    verbatim = [argument for argument in arguments if argument.startswith(("runs=", "reference="))]
    values = parse_overrides(argument for argument in arguments if argument not in verbatim)
    for key, _, text in (argument.partition("=") for argument in verbatim):
        values[key] = parse_paths(text) if key == "runs" else text
    settings = validate_settings(ReportSettings, values)

    from hsl_jax.analysis import report, tables  # Deferred, so that --help starts quickly.

    output_directory, results, notes = report.write_report(**settings.model_dump())
    print(format_table(tables.format_results(results[:MAX_PRINTED_ROWS])))
    for note in notes[:MAX_PRINTED_ROWS]:
        print(f"Note: {escape_unprintable(note)}")
    if max(len(results), len(notes)) > MAX_PRINTED_ROWS:
        print("The report has more rows than are shown here.")
    print(f"Wrote {escape_unprintable(output_directory / 'report.md')} and its figures and tables.")
    return 0


def parse_paths(text: str) -> list[str]:
    """Parses one path, or a list such as `[a,b c,'d,e']`."""
    if not text.startswith(("[", "'", '"')) or (len(text) < 256 and Path(text).exists()):
        return [text] if text else []
    with suppress(yaml.YAMLError, RecursionError):
        # YAML rejects the surrogates of non-UTF-8 bytes, so they pass as private-use characters.
        encoded = text.translate({0xDC00 + byte: 0x10FE00 + byte for byte in range(256)})
        value = yaml.load(encoded, yaml.BaseLoader)  # BaseLoader parses every scalar as a string.
        paths = [value] if isinstance(value, str) else value
        if isinstance(paths, list) and all(isinstance(path, str) for path in paths):
            surrogates = {0x10FE00 + byte: 0xDC00 + byte for byte in range(256)}
            return [path.translate(surrogates) for path in paths]
    raise UserError(
        f"cannot parse 'runs={text[:100]}'. Write runs=[a,b], and quote paths that have symbols."
    )


if __name__ == "__main__":
    run_command(main, lambda: f"{__doc__}\nKeys:\n{format_key_help(ReportSettings)}")
