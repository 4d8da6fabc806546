"""What every part that outlasts a step offers."""

from typing import Any, Protocol


class Stateful(Protocol):
    """A part is checkpointed, and its metrics are logged, under its name in ``TrainingStep.parts``."""

    def metrics(self) -> dict[str, float]:
        """As the step ends."""

    def state_dict(self) -> dict[str, Any]:
        """Values that JSON can hold, and ``Prompt`` and ``Results`` records, which a checkpoint stores apart."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from there, under settings that may have changed. A prompt that can't go on has become None."""
