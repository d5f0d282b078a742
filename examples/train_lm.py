"""Train a word language model with the sharded head: the same program as `mpsoftmax train-lm`.

    python examples/train_lm.py --gpus 8
    python examples/train_lm.py --gpus 8 --config ptb_medium --data wikitext-2

docs/language-models.md lists the flags and the config keys.
"""

import sys

from mpsoftmax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train-lm", *sys.argv[1:]]))
