"""The README's code runs as written, but on a tiny base. The manual's names and links hold."""

import re
import shlex
from pathlib import Path

import pytest
from models import QUICK, SMOL, domain_documents
from typer.main import get_command
from typer.testing import CliRunner

import sidevocab
from sidevocab import building, cli

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
README, API = PAGES[ROOT / "README.md"], PAGES[ROOT / "docs/api.md"]


@pytest.fixture
def new_user(model, tokenizer, tmp_path, monkeypatch):
    """The files that the README speaks of, and a tiny base in a folder of the real one's name."""
    monkeypatch.chdir(tmp_path)
    for part in (model, tokenizer):
        part.save_pretrained(SMOL)
    for seed, name in enumerate(["abstracts.txt", "new_abstracts.txt"]):
        Path(name).write_text("\n".join(d * 2 for d in domain_documents(40, seed)), "utf-8")
    Path("glossary.csv").write_text("term,definition\napixaban,A drug that thins the blood\n")
    # A random base needs no more training than this, and has no ordinary language to lose.
    small, resolve = QUICK | {"size": None}, building.resolve_config
    monkeypatch.setattr(
        building, "resolve_config", lambda config, view: resolve(config.replace(**small), view)
    )


def test_the_readme_runs_from_top_to_bottom(new_user, capsys):
    commands = [shlex.split(line) for line in re.findall(r"(?m)^sidevocab (.*)", README)]
    assert [words[0] for words in commands] == ["build", "generate", "eval"]
    for words in commands:
        local_base = [] if SMOL in words else ["--model", SMOL]
        result = CliRunner().invoke(cli.app, words + local_base, catch_exceptions=False)
        assert result.stdout and result.exit_code == 0
    assert "apixaban" in Path("report.html").read_text(encoding="utf-8")

    names = {}
    for block in re.findall(r"```python\n(.*?)```", README, re.DOTALL):
        exec(block, names)
    assert capsys.readouterr().out.startswith("A total of 120 patients with")
    assert [pack.trained for pack in names["vocab"].packs.values()] == [True, True]


def test_the_reference_has_every_public_name_and_command():
    commands = API.partition("## Commands")[2]
    for names, text in [(sidevocab.__all__, API), (get_command(cli.app).commands, commands)]:
        assert not [name for name in names if not re.search(rf"`(sidevocab\.)?{name}\b", text)]


def test_the_members_in_the_reference_exist(model, tokenizer):
    pack = sidevocab.Pack.from_terms(model, tokenizer, ["apixaban"])
    vocab, report = (
        sidevocab.wrap(model, tokenizer),
        sidevocab.Report(title="", pack_digest="", checks=[]),
    )
    tables = re.split(r"(?m)^\| `\w+` ", API.partition("## Classes")[2].partition("## ")[0])[1:]
    for owner, table in zip(
        [pack, vocab, vocab.tokenizer, pack.terms[0], report], tables, strict=True
    ):
        members = re.findall(
            r"`(\w+)", " ".join(row.split("|")[-2] for row in table.strip().splitlines())
        )
        assert members and not [name for name in members if not hasattr(owner, name)]


def test_every_link_leads_somewhere():
    def anchors(path):
        headings = re.findall(r"(?m)^#+ (.*)", PAGES.get(path, ""))
        return {"", *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)}

    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            assert target.exists() and anchor in anchors(target), f"{page.name}: {file}#{anchor}"
