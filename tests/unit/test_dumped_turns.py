"""Where the dumps say that an agent's turns lie. tests/trainer holds them against a real run."""

import pytest
from tokenizers import Tokenizer, decoders, models

from verl_ext.core.prefix.transcript import Trace
from verl_ext.core.records import Episode, Row
from verl_ext.plugin.driver.dumps import _places, _turns_in

pytestmark = pytest.mark.not_quick


@pytest.mark.parametrize(
    ("mask", "trace", "edges"),
    [
        ([1, 1, 0, 0, 1, 0], None, [0, 2, 4, 5]),
        ([0, 0, 0, 0, 1, 1], Trace([[1, 3], [4, 6], [8, 12]]), [0, 2, 4, 6]),  # a prefix, in a later output that is cut
        ([1, 0, 0, 1, 1, 1], Trace([[4, 6], [4, 7]], irregular="generates concurrently"), [0, 1, 3, 6]),
        ([0] * 6, None, []),
    ],
)
def test_turns_come_from_a_regular_trace_or_else_from_the_mask(mask, trace, edges):
    row = Row("a_0_0", 4 + len(mask), sum(mask))
    assert _turns_in(row, mask, Episode("a", [row], 1, 0, False, trace)) == edges


def test_a_tokenizer_that_drops_a_leading_space_does_not_shift_the_turns():
    tokenizer = Tokenizer(models.WordLevel({"▁call": 0, "▁result": 1}))
    tokenizer.decoder = decoders.Metaspace()
    text = tokenizer.decode(token_ids := [0, 1, 0, 1, 0])
    spans = _places([0, 1, 2, 3, 4, 5], token_ids, text, tokenizer)
    assert [text[start:end] for start, end in spans] == ["call", " call", " call"]
