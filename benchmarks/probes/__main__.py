"""Measures some points of one probe, and prints a line of JSON as each is done. `suite.py` starts this."""

from __future__ import annotations

import json
import logging
import sys

from ane_train import Error
from ane_train.device import open_device
from probes.catalogue import PROBES
from probes.sizes import SIZES


def main(probe: str, sizes: str, device_name: str, chip: str, first: str, stop: str) -> None:
    # The checker cautions against fp32 ports, which one probe is there to try.
    logging.getLogger("ane_train").addFilter(lambda record: "[port-form]" not in record.getMessage())
    with open_device(device_name, chip) as device:
        for point in list(PROBES[probe].points(SIZES[sizes]))[int(first) : int(stop)]:
            print(json.dumps(point.run(device, SIZES[sizes])), flush=True)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Error as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
