"""Train a face model with the sharded head: the same program as `mpsoftmax train`.

    python examples/train_arcface.py --gpus 8
    python examples/train_arcface.py --gpus 8 --config ms1mv3 --data ms1m/train.rec

docs/training.md lists the flags and the config keys.
"""

import sys

from mpsoftmax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
