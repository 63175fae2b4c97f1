from hsl_jax.analysis import tables
from hsl_jax.analysis.report import build_comparison
from hsl_jax.analysis.settings import ReportSettings


def compare_runs(**keys):
    """The comparison and presentation of the runs in the working directory, and the notes."""
    notes = []
    return *build_comparison(ReportSettings(runs=["."], **keys), notes), " ".join(notes)


def compute_results(*columns, **keys):
    """The given columns of results.csv, and the notes as one string."""
    comparison, _, notes = compare_runs(**keys)
    rows = tables.generate_result_rows(comparison)
    return [tuple(row.get(name) for name in columns) for row in rows], notes
