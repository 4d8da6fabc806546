"""Which finished episodes can be replayed, and their trajectories."""

from collections.abc import Sequence

from verl_ext.core.prefix.cuts import Trajectory, can_cut
from verl_ext.core.prefix.transcript import turn_spans
from verl_ext.core.records import Bucket, Episode, Group
from verl_ext.core.store import RowStore


def sources(group: Group, bucket: Bucket) -> list[Episode]:
    """The successes of a hard group, or the failures of an easy one, that have something to replay."""
    return [
        episode
        for episode in group.episodes
        if episode.passed == bucket.is_hard and can_cut([span.stop - span.start for span in _spans(episode)])
    ]


def read_trajectories(episodes: Sequence[Episode], store: RowStore) -> dict[str, Trajectory]:
    """By ``Episode.key``. An episode's last row holds all of its turns."""
    trajectories = {}
    for episode, ids in zip(episodes, store.token_ids([each.key for each in episodes]), strict=True):
        turns, observations = [ids[span] for span in _spans(episode)], episode.trace and episode.trace.observations
        trajectories[episode.key] = Trajectory(turns, list(observations or ())[: len(turns) - 1], episode.key)
    return trajectories


def _spans(episode: Episode) -> list[slice]:
    if episode.trace is None or episode.trace.irregular:
        return []
    return turn_spans(episode.trace, episode.rows[-1].length)
