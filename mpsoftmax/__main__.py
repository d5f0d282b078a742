"""`python -m mpsoftmax` is the `mpsoftmax` command."""

import sys

from mpsoftmax.cli import main

if __name__ == "__main__":
    sys.exit(main())
