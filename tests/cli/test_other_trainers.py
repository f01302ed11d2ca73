"""Settings that people bring from mlx-lm and TRL."""

import pytest
import torch
import transformers
from support import runs
from support.tuning_jobs import flags, tune

import ane_train
from ane_train.cli.main import main
from ane_train.options import Options
from ane_train.training.optimizers import learning_rate


@pytest.mark.parametrize("schedule", ["linear", "constant"])
def test_with_no_warm_up_a_schedule_is_that_of_transformers(schedule):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)
    theirs, options = (
        transformers.get_scheduler(schedule, optimizer, 0, 13),
        Options(schedule=schedule, warmup=0, steps=13, lr=0.5),
    )
    for step in range(1, 14):
        assert learning_rate(options, step) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


def test_a_warm_up_below_1_is_a_share_of_the_run_and_resumes(desk, refusal):
    job = {"steps": 10, "warmup": 0.25, "schedule": "linear", "lr": 0.021}
    tune("run", max_time=1e-9, **job)
    assert main([*flags("run", max_time="1h", **job), "--resume"]) == 0
    rates = [record["lr"] for record in runs.metrics(desk / "run")]
    assert rates == pytest.approx([0.007, 0.014, 0.021, 0.021, 0.018, 0.015, 0.012, 0.009, 0.006, 0.003])
    assert "a whole number from 0, or a share below 1" in refusal(flags("other", warmup=1.5))


@pytest.mark.parametrize(
    ("theirs", "adapted"),
    [("all-linear", 7), (["self_attn.q_proj", "mlp.up_proj"], 2), ("self_attn.q_proj,v_proj", 2)],
)
def test_targets_may_be_spelled_as_peft_and_mlx_lm_spell_them(theirs, adapted):
    trained = runs.make_trainer(lora_rank=2, lora_targets=theirs).model.adapter
    assert trained.parameters.keys() == runs.small_model().add_adapter(2, targets=theirs).parameters.keys()
    assert len(trained.parameters) == 2 * adapted


@pytest.mark.parametrize("target", ["mlp.c_proj", "layers.0.self_attn.q_proj"])
def test_a_target_that_would_adapt_more_than_it_names_is_refused(target):
    with pytest.raises(ane_train.Error, match="lora_targets must be one or more of"):
        Options(lora_targets=target)


def test_steps_that_were_counted_for_unpacked_rows_are_pointed_out_before_the_first(desk, capsys):
    job = {"steps": 40, "batch_size": 4, "seq_len": 512, "max_time": 1e-9}
    tune("packed", **job)
    assert "passes over the data, as a packed row holds" in capsys.readouterr().err
    assert main([*flags("single", **job), "--no-pack"]) == 0
    assert "passes over" not in capsys.readouterr().err
