import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text("utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in PAGES[page]], ids=lambda page: page.name)
def test_the_examples_run(page, demo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").symlink_to(demo)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)), names)
    assert names["result"].status == "ok"


def test_links_and_documented_options_exist():
    options = (ROOT / "torchmpam/cli/arguments.py").read_text("utf-8")
    for page, text in PAGES.items():
        for target in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (page.parent / target).exists(), (page, target)
        for command in re.findall(
            r"torchmpam (?:demo|train|segment|refine|shapes|evaluate|crossval|inspect|export|compare)[^`\n]*", text
        ):
            assert all(f'"{option}"' in options for option in re.findall(r"--[a-z-]+", command)), command
