"""What the names on a stack say that a rank is doing."""

import pytest

from ddptop.stacks.classify import activity_of, classify
from ddptop.wire.samples import Frame, Stack


@pytest.mark.parametrize(
    ("functions", "beyond_step", "doing"),
    [
        (["wait", "save_all", "loop", "<module>"], 2, "saving"),
        (["wait", "run_validation", "loop"], 2, "evaluating"),
        (["wait", "loop", "evaluate_config", "<module>"], 1, ""),
        (["wait", "loop", "train_and_evaluate"], None, ""),
        (["wait", "Upload.on_log", "Trainer._maybe_log_save_evaluate", "Trainer.train"], 3, ""),
        (["wait", "Trainer._save_checkpoint", "Trainer._maybe_log_save_evaluate", "Trainer.train"], 3, "saving"),
        (["wait", "checkpoint_block", "Module._call_impl", "loop"], 3, ""),
    ],
)
def test_only_a_function_that_is_outside_the_training_step_and_named_for_one_thing_counts(
    functions, beyond_step, doing
):
    frames = [Frame("job.py", 1, name, user=True) for name in functions]
    assert activity_of(Stack(0, frames, beyond_step=beyond_step)) == doing


@pytest.mark.parametrize(
    ("module", "function", "is_stuck"), [("queue", "join", True), ("queue", "get", False), ("threading", "join", False)]
)
def test_a_wait_for_work_that_was_put_in_a_queue_is_not_idle(module, function, is_stuck):
    library = "/usr/lib/python3.11"
    frames = [Frame(f"{library}/threading.py", 1, "wait"), Frame(f"{library}/{module}.py", 1, function)]
    assert classify([*frames, Frame("job.py", 1, "main", user=True)]).waits_for_a_lock == is_stuck
