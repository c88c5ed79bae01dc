"""`srzoo eval`, from a checkout. See `python eval.py --help`."""

import sys

from srzoo.cli.main import run_command

if __name__ == "__main__":
    sys.exit(run_command("eval", sys.argv[1:], "eval.py"))
