"""`fit` calls a program's own methods as the first release did."""

from types import SimpleNamespace

from support.runs import SETTINGS, small_model, story

from ane_train import Trainer


def test_a_callback_needs_only_the_members_that_its_run_uses(tmp_path):
    (data := tmp_path / "story.txt").write_text(story(40))
    heard = []
    callback = SimpleNamespace(
        should_stop=False, **dict.fromkeys(["on_start", "on_step", "on_end"], heard.append)
    )
    with Trainer(small_model(), **SETTINGS, steps=1) as trainer:
        history = trainer.fit(data, eval_batches=0, callbacks=[callback])
    assert heard[1:] == [history[0], history.report]


def test_a_subclass_gets_arrays_in_step_and_decides_the_validation_loss(tmp_path):
    (data := tmp_path / "story.txt").write_text(story(40))
    shapes = []

    class Own(Trainer):
        def step(self, tokens, mask):
            shapes.append(tokens.shape)
            return super().step(tokens, mask)

        def evaluate(self, tokens, mask):
            return 3.0 * len(tokens), len(tokens)

    with Own(small_model(), **SETTINGS, steps=2) as trainer:
        assert trainer.fit(data).report["val_loss"] == 3.0
    assert shapes == [(1, 33)] * 2
