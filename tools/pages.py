"""Parses the code blocks of a documentation page, and runs them in order."""

import re
import shlex
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import NamedTuple

from covary.cli import main

ROOT = Path(__file__).parents[1]
CODE_FENCE = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```$', re.DOTALL | re.MULTILINE)


class CodeBlock(NamedTuple):
    language: str
    title: str
    text: str


def read_code_blocks(page: str, language: str | None = None) -> list[CodeBlock]:
    all_blocks = map(CodeBlock._make, CODE_FENCE.findall((ROOT / page).read_text(encoding="utf-8")))
    return [block for block in all_blocks if language in (None, block.language)]


def parse_commands(block: CodeBlock) -> list[list[str]]:
    """Return the tokens of each command in a shell block."""
    lines = block.text.replace("\\\n", " ").splitlines()
    return [tokens for line in lines if (tokens := shlex.split(line, comments=True))]


def run_page(page: str) -> dict:
    """Run the code blocks of `page` in the working directory, and return the Python namespace.

    A block with a title is written to that file. A `text` block must quote the output of the
    previous block.
    """
    namespace, last_output = {}, ""
    for block in read_code_blocks(page):
        if block.language == "text":
            for line in block.text.splitlines():
                if " ".join(line.split()) not in " ".join(last_output.split()):
                    raise AssertionError(
                        f"{page} quotes {line!r}, but the output is:\n{last_output}"
                    )
            continue
        with redirect_stdout(StringIO()) as output:
            if block.title:
                Path(block.title).write_text(block.text, encoding="utf-8")
            elif block.language == "python":
                exec(compile(block.text, page, "exec"), namespace)
            else:
                for program, *arguments in parse_commands(block):
                    if program != "covary":
                        raise ValueError(f"{page} runs {program}; only covary is supported.")
                    main(arguments)
        last_output = output.getvalue()
    return namespace
