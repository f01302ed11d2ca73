import pytest

from ane_train.device.power import Energy
from ane_train.runs.recording import energy
from ane_train.runs.recording.metrics import Progress


def account_for(progress, monkeypatch, ranks=1, works=True):
    """The machine draws 2 + 5 + 1 W, and its counters move only every half second."""
    began = progress.elapsed_s

    class Meter:
        def read(self):
            seconds = (progress.elapsed_s - began) // 0.5 * 0.5
            return Energy(2 * seconds, 5 * seconds, seconds) if works and seconds else None

    monkeypatch.setattr(energy, "PowerMeter", Meter)
    return energy.EnergyTotals(progress, ranks)


def train(account, progress, steps):
    records = []
    for _ in range(steps):
        progress.elapsed_s += 0.125
        progress.tokens += 100
        records.append(account.for_record())
    return records


def test_power_is_averaged_over_seconds(monkeypatch):
    progress = Progress(elapsed_s=30.0)
    records = train(account_for(progress, monkeypatch), progress, 160)
    assert not any("power_w" in record for record in records[:15])
    assert all(record["power_w"] == {"ane": 2, "cpu": 5, "gpu": 1} for record in records[15:])
    assert records[-1]["energy_j"] == 160


@pytest.mark.parametrize("ranks", [1, 2])
def test_totals_run_on_over_processes_and_leave_out_what_was_not_metered(monkeypatch, ranks):
    progress, reports = Progress(), []
    for works in (False, True, False, True):
        account = account_for(progress, monkeypatch, ranks, works)
        train(account, progress, 12)
        reports.append(account.for_report())
    assert reports[0] == {"energy_j": None, "mean_power_w": None, "joules_per_token": None}
    assert reports[-1] == {"energy_j": 24, "mean_power_w": 8, "joules_per_token": 0.01 * ranks}
