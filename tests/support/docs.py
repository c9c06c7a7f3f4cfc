"""The code blocks of the docs."""

import re
from pathlib import Path
from typing import NamedTuple

from tests.support.processes import REPOSITORY

PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")])


class Block(NamedTuple):
    page: Path
    heading: str
    excuse: str | None
    language: str
    code: str

    @property
    def run_by(self):
        """The test file that the comment above the block names, if it names one."""
        if self.excuse and self.excuse.startswith("run by"):
            return REPOSITORY / self.excuse.split()[-1]
        return None


def blocks_of(page):
    heading = ""
    pattern = r"^#+ ([^\n]+)|(?:^<!-- ((?:not run|run by)[^\n]+) -->\n)?^```(\w+)\n(.*?)^```"
    for match in re.finditer(pattern, page.read_text(), re.MULTILINE | re.DOTALL):
        heading = match[1] or heading
        if match[3] and match[3] != "text":
            yield Block(page, heading, *match.groups()[1:])


BLOCKS = [block for page in PAGES for block in blocks_of(page)]


def check_blocks_were_run(test_file, programs):
    """Each block that is marked `run by <test_file>` must be part of one of these texts."""
    promised = [b for b in BLOCKS if b.run_by and b.run_by.samefile(test_file)]
    assert promised, f"No block is marked as run by {test_file}."
    programs = list(programs)
    for block in promised:
        ran = any(block.code.strip() in program for program in programs)
        assert ran, f"{block.page.name}, {block.heading}: this was not run:\n{block.code}"
