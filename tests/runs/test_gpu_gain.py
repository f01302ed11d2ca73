"""What the closing report says of the GPU."""

import pytest
from support.runs import make_trainer, story

from ane_train import Callback
from ane_train.runs.showing.lines import report_lines


class End(Callback):
    def on_end(self, report):
        self.report = report


def report_of(tmp_path, **options):
    (tmp_path / "story.txt").write_text(story())
    with make_trainer(steps=2, plan="fused", eval_batches=0, **options) as trainer:
        trainer.fit(str(tmp_path / "story.txt"), callbacks=[end := End()])
    return end.report


def test_a_run_on_the_neural_engine_hears_what_the_gpu_would_gain(ane_double, tmp_path):
    report = report_of(tmp_path, device="ane")
    assert report["modelled_gpu_gain"]["speed_up"] > 1  # The double is far slower than any GPU.
    for speed_up, said in [(1.3, "steps are modelled to be 1.3 times"), (500, "so small that --device gpu")]:
        report["modelled_gpu_gain"]["speed_up"] = speed_up
        assert any(said in line for line in report_lines(report, None))


def test_a_forecast_that_fails_costs_the_run_nothing(ane_double, tmp_path, monkeypatch):
    monkeypatch.setattr("ane_train.runs.recording.gpu_gain.gain_from_gpu", lambda *_: 1 / 0)
    report = report_of(tmp_path, device="ane")
    assert (report["status"], report["modelled_gpu_gain"]) == ("finished", None)


@pytest.mark.parametrize("device", ["emulator", "gpu"])
def test_other_runs_hear_nothing(device, tmp_path):
    assert report_of(tmp_path, device=device)["modelled_gpu_gain"] is None
