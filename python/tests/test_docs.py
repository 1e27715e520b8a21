"""The examples of the docs."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "page", ["README.md", "docs/python.md", "docs/loader.md", "docs/cluster.md"]
)
def test_the_examples_run(python, page):
    text = (Path(__file__).parents[2] / page).read_text()
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert blocks
    assert python("".join(blocks) + "print('ended')").endswith("ended")
