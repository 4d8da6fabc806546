"""Lays sequences out as one prefix tree, so that a model computes each token that they share once."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

_PLAIN_ATTENTION = {"llama", "qwen2", "qwen3"}
_BLOCK_NODES, _LATER_BLOCK_NODES = 64, 16
"""Nodes that are added later each end another reply, and share fewer ancestors than neighbours in a text do."""


class TokenTree:
    """One node for each distinct prefix. ``[5, 6, 7]`` and ``[5, 6, 8]`` take the nodes 0, 1, 2 and 0, 1, 3.

    The model reads the nodes as one sequence, in which each has its depth as position and attends to its ancestors.
    A node's parent always comes before it, so nodes that are added later can be run on the cache of the earlier ones.
    """

    ROOT = -1

    def __init__(self) -> None:
        self._nodes: dict[tuple[int, int], int] = {}
        self._tokens: list[int] = []
        self._parents: list[int] = []

    def __len__(self) -> int:
        return len(self._tokens)

    def add(self, tokens: Iterable[int], parent: int = ROOT) -> list[int]:
        """The node of each token, where ``tokens`` follow ``parent``."""
        path = []
        for token in tokens:
            node = self._nodes.setdefault((parent, token), len(self))
            if node == len(self):
                self._tokens.append(token)
                self._parents.append(parent)
            path.append(node)
            parent = node
        return path

    def close(self) -> None:
        """Tokens that are added from now on get new nodes, and share them only with one another."""
        self._nodes.clear()

    def model_inputs(self, start: int = 0) -> dict[str, Any]:
        """The arguments with which a model that ``suits_a_tree`` computes the nodes from ``start`` on."""
        parents = torch.tensor([*self._parents, self.ROOT])  # as an index, ROOT is the last place: its own parent
        ancestors = [torch.arange(start, len(self))]
        while ((above := parents[ancestors[-1]]) != self.ROOT).any():
            ancestors.append(above)
        paths = torch.stack(ancestors, dim=1)
        return {
            "input_ids": torch.tensor([self._tokens[start:]]),
            "position_ids": (paths != self.ROOT).sum(1)[None] - 1,
            "attention_mask": torch.empty(1, 1, 0, 0),  # transformers builds no mask where it is given a 4-D one
            "tree_blocks": [_Block(part) for part in paths.split(_LATER_BLOCK_NODES if start else _BLOCK_NODES)],
        }


class _Block:
    """Neighbouring nodes, and the few others that any of them attends to."""

    def __init__(self, paths: torch.Tensor) -> None:
        seen, columns = paths.unique(return_inverse=True)
        mask = torch.zeros(len(paths), len(seen), dtype=torch.bool).scatter_(1, columns, True)
        self.seen, self.mask = seen[seen != TokenTree.ROOT], mask[:, seen != TokenTree.ROOT]


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *args: Any,
    tree_blocks: list[_Block] | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """transformers' ``sdpa``, which takes a tree block by block: one mask over all its nodes would be mostly empty."""
    if tree_blocks is None:
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)
    outputs = [
        torch.nn.functional.scaled_dot_product_attention(
            queries,
            key.index_select(2, block.seen),
            value.index_select(2, block.seen),
            block.mask,
            scale=kwargs["scaling"],
            enable_gqa=True,
        ).transpose(1, 2)
        for queries, block in zip(query.split(len(tree_blocks[0].mask), dim=2), tree_blocks, strict=True)
    ]
    return torch.cat(outputs, dim=1), None


AttentionInterface.register("sdpa", _attention)


def suits_a_tree(model: Any) -> bool:
    """False for a model that a tree might compute wrongly, such as one with sliding windows, recurrence or dropout."""
    config = model.config
    return (
        config.model_type in _PLAIN_ATTENTION
        and config._attn_implementation == "sdpa"
        and not getattr(config, "sliding_window", None)
        and not config.attention_dropout
    )
