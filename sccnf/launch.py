"""This process's place in a job that `torchrun` started. It is read from the environment, so torch need not load."""

import os

ALONE = "SCCNF_ALONE"  # the environment variable that keeps the processes of `torchrun` independent


def is_launched() -> bool:
    """Whether `torchrun` started this process to share a job."""
    return "TORCHELASTIC_RUN_ID" in os.environ and not os.environ.get(ALONE)


def is_leader() -> bool:
    """Whether this process has rank 0, found without waiting for the others."""
    return not is_launched() or os.environ.get("RANK", "0") == "0"
