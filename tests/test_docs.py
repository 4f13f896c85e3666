"""The manual's examples run, and its links resolve."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


# The other pages' examples download models or build extensions, as tests/model and tests/extension do.
@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/formats.md", "docs/switching.md"])
def test_examples_run(page):
    blocks = [block for block in examples(page) if "from_pretrained" not in block]
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {})


@pytest.mark.slow
def test_the_readmes_first_example_chats_from_a_small_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(compile(examples("README.md")[0], "README.md", "exec"), {})
    assert "Paris" in capsys.readouterr().out
    assert round(sum(path.stat().st_size for path in tmp_path.glob("*/*.safetensors")) / 1e6) == 76


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
