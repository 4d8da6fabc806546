"""Which kind of skewed group a pass count makes."""

from verl_ext.config import PrefixConfig
from verl_ext.core.records import Bucket, PassCount


def active_buckets(config: PrefixConfig) -> list[Bucket]:
    return [bucket for bucket in Bucket if config.sides in ("both", "hard" if bucket.is_hard else "easy")]


def classify(count: PassCount, config: PrefixConfig) -> Bucket | None:
    """The group's bucket, if it has one and its side is switched on. Each side splits at its midpoint."""
    if not count.has_signal:
        return None
    if count.rate < config.hard_below:
        bucket = Bucket.VERY_HARD if count.rate < config.hard_below / 2 else Bucket.HARD
    elif count.rate > config.easy_above:
        bucket = Bucket.VERY_EASY if count.rate > (1 + config.easy_above) / 2 else Bucket.EASY
    else:
        return None
    return bucket if bucket in active_buckets(config) else None
