"""`srzoo train`, from a checkout. See `python train.py --help`."""

import sys

from srzoo.cli.main import run_command

if __name__ == "__main__":
    sys.exit(run_command("train", sys.argv[1:], "train.py"))
