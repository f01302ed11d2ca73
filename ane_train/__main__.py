"""python -m ane_train COMMAND"""

import sys

from ane_train.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
