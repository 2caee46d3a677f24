import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_examples_run(page, demo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").symlink_to(demo)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), names)
    assert names["result"].status == "ok"


def test_links_and_documented_options_exist():
    options = (ROOT / "torchmpam/cli/arguments.py").read_text()
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
        for command in re.findall(
            r"torchmpam (?:demo|train|segment|refine|shapes|evaluate|crossval|inspect)[^`\n]*", page.read_text()
        ):
            assert all(f'"{option}"' in options for option in re.findall(r"--[a-z-]+", command)), command
