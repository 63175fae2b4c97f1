"""The keys of `python -m hsl_jax.report`."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from hsl_jax.config.schema import StepCount
from hsl_jax.settings import PathText, Settings

Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4096)]


class ReportSettings(Settings):
    runs: Annotated[list[PathText], Field(min_length=1)]
    """A path, or a list of them: run directories, their ancestors, or glob patterns."""
    out: PathText = "report"
    """The output directory."""
    metric: Name | None = None
    """`win_rate` (the default, with wins) or `return`. Other logged metrics change only curves."""
    scores: Literal["auto", "training", "last", "best"] = "auto"
    """Final scores are from `training`, or evaluate's `last` or `best`. `auto` prefers `last`."""
    labels: dict[PathText, Name] = Field(default_factory=dict)
    """New names for methods, tasks and metrics, such as {hsl:Ours,runs/ablation:No skills}."""
    order: list[PathText] = Field(default_factory=list)
    """The methods and tasks that come first in figures and in the summary table."""
    colors: dict[PathText, Name] = Field(default_factory=dict)
    """Matplotlib colours of methods, such as {hsl:red,qmix:#0072B2}."""
    step: StepCount | None = None
    """The step to compare at. By default the greatest that each method has finished."""
    reference: str | None = None
    """The method whose probability of improvement is given. By default the best."""
    top: Annotated[int, Field(gt=0, le=20)] = 10
    """Figures show this many methods on each task, best first. Tables list all."""
