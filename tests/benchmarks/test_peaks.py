import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
SMALL = """
import measure, random_checkpoints
random_checkpoints.SHAPES["small"] = random_checkpoints._llama(128, 256, 2, (4, 2), 512, tied=False)
measure.main()
"""


def peak(**options):
    case = {"name": "", "runner": "peak", "model": "small", "seq_len": 32}
    case["options"] = {"device": "emulator", "lora_rank": 8} | options
    path = os.pathsep.join(filter(None, [str(BENCHMARKS), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-c", SMALL, json.dumps(case)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path})
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(("bits", "quick", "weights"), [(4, True, "streamed"), (16, False, "separate")])
def test_a_peak_is_that_of_a_train_command_on_a_random_checkpoint(bits, quick, weights):
    found = peak(bits=bits, quick=quick, limit_gb=2.0, once=not quick)
    assert found["choice"] == {"weights": weights, "recompute": "off", "offload": "off"}
    assert 0.3 < found["peak_bytes"] / found["estimate_bytes"] < 2
