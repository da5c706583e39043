"""The README's code runs as written, but on a tiny base. The manual's names and links hold."""

import re
import shlex
import tomllib
from pathlib import Path

import api_page
import pytest
from models import domain_documents, masked_tokenizer, save_base, tiny_bert
from typer.main import get_command
from typer.testing import CliRunner

import sidevocab
from sidevocab import cli
from sidevocab.building import build as building

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text(encoding="utf-8") for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
}
CHAT_MODEL, ENCODER = (
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
)
README, API = PAGES[ROOT / "README.md"], PAGES[ROOT / "docs/api.md"]


@pytest.fixture
def new_user(model, tokenizer, tmp_path, monkeypatch):
    """The files that the README speaks of, and tiny bases in folders of the real ones' names."""
    monkeypatch.chdir(tmp_path)
    tokenizer.chat_template = "{{ messages[0].content }}"
    save_base(model, tokenizer, CHAT_MODEL)
    save_base(tiny_bert(masked_tokenizer()).bert, masked_tokenizer(), ENCODER)
    Path("abstracts.txt").write_text("\n".join(d * 2 for d in domain_documents(40)), "utf-8")
    Path("glossary.csv").write_text("term,definition\nKestrel,The billing service of Fridays\n")
    monkeypatch.setattr(building, "default_tokens", lambda *_: 3000)  # Enough for a random base.


def test_the_readme_runs_from_top_to_bottom(new_user, capsys):
    commands = [shlex.split(line) for line in re.findall(r"(?m)^sidevocab (.*)", README)]
    statuses = []
    for words in commands:
        local_base = [] if CHAT_MODEL in words else ["--model", CHAT_MODEL]
        result = CliRunner().invoke(cli.app, words + local_base, catch_exceptions=False)
        statuses.append((words[0], result.exit_code))
    # A random base learns no meaning, so it doesn't pass.
    assert statuses == [("build", 0), ("generate", 0), ("eval", 3), ("build", 0)]
    assert "Kestrel" in Path("report.html").read_text(encoding="utf-8")

    names = {}
    for block in re.findall(r"```python\n(.*?)```", README, re.DOTALL):
        exec(block, names)
    assert capsys.readouterr().out and names["query"].shape == (32,)
    trained = {name: pack.trained for name, pack in names["vocab"].packs.items()}
    assert trained == {"port": True, "it": True, "tags": False}


def test_the_reference_has_every_public_name_and_command():
    grouped = " ".join(api_page.GROUPS.values()).split()
    assert sorted([*grouped, "SideVocabError"]) == sidevocab.__all__
    table = API.partition("## Commands")[2].partition("\n## ")[0]
    commands = get_command(cli.app).commands
    assert not [name for name in commands if not re.search(rf"`{name}\b", table)]


@pytest.mark.generated
def test_the_reference_follows_the_docstrings():
    is_current = api_page.updated_page() == API
    assert is_current, "docs/api.md is out of date. Run: python tests/support/api_page.py"


def test_the_architecture_page_names_files_and_bounds_that_exist():
    page = PAGES[ROOT / "docs/architecture.md"]
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", page)
    roots = ROOT / "sidevocab", ROOT
    assert paths and [path for path in paths if not any((r / path).exists() for r in roots)] == []
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    bounds = set(re.findall(r"`(\w+>=[^`]+)`", page))
    assert {text for text in project["dependencies"] if "<" in text} <= bounds
    assert bounds <= set(project["dependencies"])


def test_every_link_leads_somewhere():
    def anchors(path):
        headings = re.findall(r"(?m)^#+ (.*)", PAGES.get(path, ""))
        return {
            "",
            *(re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings),
        }

    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            assert target.exists() and anchor in anchors(target), f"{page.name}: {file}#{anchor}"
