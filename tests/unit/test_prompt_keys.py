import numpy as np
import pytest
from PIL import Image

from verl_ext.core.prompts.keys import prompt_key

ROW = {
    "uid": "a",
    "index": 3,
    "data_source": "sums",
    "raw_prompt": [{"role": "user", "content": "1 + 1?"}],
    "reward_model": {"style": "rule", "ground_truth": "2"},
    "extra_info": {"index": 3, "levels": [1, 2]},
}


def key(**changes):
    return prompt_key({**ROW, **changes})


def test_a_key_is_the_same_in_every_process_and_release():
    assert key() == "bfb4b03648e49cd777b33278ecacf1a9"


@pytest.mark.parametrize(
    "change",
    [
        {"uid": "b", "index": 9, "extra_info": {"index": 9, "levels": [1, 2]}},
        {"ability": "a new column"},
        {"reward_model": {"ground_truth": "2", "style": "rule", "field of other rows": None}},
        {"extra_info": {"levels": np.array([1, 2])}, "raw_prompt": np.array(ROW["raw_prompt"])},
    ],
)
def test_a_key_survives_another_dispatch_and_another_file(change):
    assert key(**change) == key()


def test_another_question_gold_task_or_image_is_another_key():
    def picture(colour):
        return [{"role": "user", "content": [{"type": "image", "image": Image.new("RGB", (2, 2), colour)}]}]

    changes = [{}, {"raw_prompt": []}, {"reward_model": {"ground_truth": "3"}}, {"extra_info": {"levels": [2]}}]
    changes += [{"data_source": "other"}, {"raw_prompt": picture("red")}, {"raw_prompt": picture("blue")}]
    assert len({key(**change) for change in changes}) == len(changes)
    assert key(raw_prompt=picture("red")) == key(raw_prompt=picture("red"))
