"""Maps the summaries and array names of earlier format versions to the current ones."""

from hsl_jax.storage.files import Record

FORMAT_VERSION = 2

_STORED_NAMES = {
    1: {
        "seeds.rollout_count": "seeds.collections",
        # Version 1 has only whole episodes, and stores every completed episode.
        "seeds.learner.stored_count": "seeds.progress.episodes",
        "seeds.learner.pending_updates": "seeds.updates_owed",
        "seeds.learner.target_age": "seeds.target_age",
        "seeds.learner.priorities": "seeds.priorities",
    }
}


def get_stored_name(name: str, format_version: int) -> str:
    """The name that the array now called `name` has in a checkpoint of `format_version`."""
    return _STORED_NAMES.get(format_version, {}).get(name, name)


def migrate_summary(summary: Record) -> Record:
    """`summary` with `precision`, which version 1 records only in the device description."""
    if summary["format_version"] == 1 and "device" in summary:
        return {"precision": "mixed" if "mixed" in summary["device"] else "float32"} | summary
    return summary
