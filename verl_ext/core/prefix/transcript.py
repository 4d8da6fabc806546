"""Follows one episode's calls to the policy: what to replay in each, and which positions get no loss."""

import zlib
from array import array
from collections.abc import Sequence

from verl_ext.core.records import Prefix, Trace


class Transcript:
    """The token sequence of one episode.

    Replay needs a history that only grows: each call's prompt must begin with the previous prompt and its reply.
    One position, ``prefix_end``, then splits the sequence, and nothing before it gets a loss. A prompt of 4 tokens,
    a replayed turn of 3, an observation of 2 and a live turn of 2 give ``prefix_end`` 7, and turn a response mask
    of 1 1 1 0 0 1 1 into 0 0 0 0 0 1 1.
    """

    def __init__(self, prefix: Prefix) -> None:
        self.prefix = prefix
        self.trace = Trace()
        self.prefix_end = 0
        self._history: list[int] = []
        self._open_calls = 0

    def begin_call(self, prompt: Sequence[int], budget: int) -> tuple[list[int], bool]:
        """The saved tokens that this call's reply starts with, and whether they are all of it."""
        self._open_calls += 1
        if self._open_calls > 1:
            self.trace.irregular = "generates concurrently"
        elif list(prompt[: len(self._history)]) != self._history:
            self.trace.irregular = self.trace.irregular or "rewrites its history"
        if self.trace.irregular:
            return [], False
        turn = len(self.trace.turns)
        if len(self.trace.observations) < turn:
            self._observe(prompt[len(self._history) :])
        if turn < len(self.prefix.turns):
            return list(self.prefix.turns[turn]), True
        if turn == len(self.prefix.turns) and len(self.prefix.opening) < budget:
            return list(self.prefix.opening), False
        return [], False

    def _observe(self, tokens: Sequence[int]) -> None:
        checksum, index = zlib.crc32(array("i", tokens)), len(self.trace.observations)
        self.trace.observations.append(checksum)
        if index < len(self.prefix.observations) and checksum != self.prefix.observations[index]:
            self.trace.divergences += 1

    def end_call(self, prompt: Sequence[int], replayed: Sequence[int], generated: Sequence[int]) -> None:
        self._open_calls -= 1
        self._history = [*prompt, *replayed, *generated]
        self.trace.turns.append([len(prompt), len(self._history)])
        self.trace.tokens_replayed += len(replayed)
        self.trace.tokens_generated += len(generated)
        if replayed:
            self.prefix_end = len(prompt) + len(replayed)

    def fail_call(self) -> None:
        """The call raised. A loop that tries again gets the same saved tokens."""
        self._open_calls -= 1

    def mask(self, prompt: Sequence[int], response: Sequence[int], response_mask: Sequence[int]) -> list[int]:
        """One output's mask, with the prefix zeroed. The output may stop short of the history, or run past it."""
        sequence = [*prompt, *response]
        shared = min(len(sequence), len(self._history))
        if sequence[:shared] != self._history[:shared]:
            self.trace.irregular = self.trace.irregular or "rewrites its history"
        hidden = min(max(self.prefix_end - len(prompt), 0), len(response_mask))
        return [0] * hidden + list(response_mask[hidden:])


def turn_spans(trace: Trace, length: int) -> list[slice]:
    """Where the turns lie in a stored sequence of ``length`` tokens, which the length limit may have cut."""
    return [slice(start, min(end, length)) for start, end in trace.turns if start < length]
