"""A user whose model validates best at step 5, who adds files to each checkpoint, and who starts a second job."""

from pathlib import Path

from verl.trainer.ppo.checkpoint_callback import CheckpointCallback

from harness import user_code
from harness.probe import current_step, record
from verl_ext.errors import ExtError
from verl_ext.plugin.checkpoint.admission import admit


def reward(data_source, solution_str, ground_truth, extra_info):
    found = user_code.reward(data_source, solution_str, ground_truth, extra_info)
    return {**found, "acc": 1.0 if current_step() == 5 else found["acc"] / 2}


class Callback(CheckpointCallback):
    def on_save(self, trainer, global_step, checkpoint_dir, **kwargs):
        for name in ("actor/notes.txt", "actor/huggingface/README.md"):
            Path(checkpoint_dir, name).write_text("mine")
        if global_step == 4:
            try:
                admit(self.config)
            except ExtError as error:
                record("second job", error=str(error))
