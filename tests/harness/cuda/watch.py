"""Looks at what passes between a model and its loss."""

import torch


class WatchedLoss:
    """Keeps each row's log-probs, and the loss's gradient at them, by the row's uid and session."""

    def __init__(self, loss_fn):
        self._loss_fn, self.log_probs, self.gradients = loss_fn, {}, {}

    def __call__(self, model_output, data, **kwargs):
        values, offsets = model_output["log_probs"].values(), model_output["log_probs"].offsets()
        names = list(zip(data.get("uid").tolist(), data.get("session_id").tolist(), strict=True))

        def by_row(whole):
            parts = whole.detach().float().cpu().split(offsets.diff().tolist())
            return {name: part.clone() for name, part in zip(names, parts, strict=True)}

        self.log_probs.update(by_row(values))
        values.register_hook(lambda gradient: self.gradients.update(by_row(gradient)))
        log_probs = torch.nested.nested_tensor_from_jagged(values, offsets)
        return self._loss_fn(model_output={**model_output, "log_probs": log_probs}, data=data, **kwargs)
