"""Makes the aggregator spill the smallest evaluation, and tells when it does."""

from aggregator.settings import Execution
from aggregator.spilling.files import SpillFile
from aggregator.spilling.memory import Memory

SPILLING = "1KiB"


def execution_with(memory):
    return Execution(memory=Memory.parse(memory))


def on_each_spill(tell, patch=setattr):
    put = SpillFile.put

    def telling(file, value):
        tell()
        return put(file, value)

    patch(SpillFile, "put", telling)
