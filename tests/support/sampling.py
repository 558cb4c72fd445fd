"""Which cases of a long list run by default. Each commit takes its own share of them."""

import os
import subprocess
from pathlib import Path

VARIABLE = "RAGGED_TEST_SAMPLE"


def _number_of_commit():
    command = ["git", "-C", str(Path(__file__).parent), "rev-parse", "HEAD"]
    try:
        return int(subprocess.run(command, capture_output=True, text=True).stdout[:7], 16)
    except (OSError, ValueError):  # not a checkout
        return 0


# In the environment, so that every worker agrees even if a commit is made meanwhile.
TURN = int(os.environ.get(VARIABLE) or os.environ.setdefault(VARIABLE, str(_number_of_commit())))


def is_chosen(place, count, one_in, turn=TURN):
    """At least one of any list is, and ``one_in`` turns in a row choose them all."""
    return (place + turn) % min(one_in, count) == 0
