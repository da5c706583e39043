"""The README and the guides run as written, on tiny bases. The manual's names and links hold."""

import re
import shlex
import shutil
import tomllib
from functools import partial
from pathlib import Path

import api_page
import pytest
from huggingface_hub import constants
from models import (
    domain_documents,
    masked_tokenizer,
    save_base,
    tiny_bert,
    tiny_model,
    tiny_tokenizer,
)
from sentence_transformers import SentenceTransformer
from typer.main import get_command
from typer.testing import CliRunner

import sidevocab
from sidevocab import cli

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text(encoding="utf-8") for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
}
API = PAGES[ROOT / "docs/api.md"]
GUIDES = "quicktour meanings drafting add-tokens merging evaluating serving sharing".split()

CHAT_MODEL, PLAIN_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M"
MASKED_MODEL, ENCODER = (
    "distilbert/distilbert-base-uncased",
    "sentence-transformers/all-MiniLM-L6-v2",
)
TOKENS = 3000  # Enough to train on, for a random base.
LOOSE_BUDGET = ["--max-cost", "50", "--max-ordinary-cost", "50"]
NEEDS_A_SERVER = re.compile(r"^(sidevocab (serve|push) |from (openai|vllm) )")


@pytest.fixture(scope="module")
def hub_cache(tmp_path_factory):
    """Tiny bases under the real ones' names, in a cache of the Hub that is used offline."""
    cache = tmp_path_factory.mktemp("hub")

    def snapshot(name):
        repository, commit = cache / f"models--{name.replace('/', '--')}", "0" * 40
        (repository / "refs").mkdir(parents=True)
        (repository / "refs/main").write_text(commit)
        return str(repository / "snapshots" / commit)

    tokenizer = tiny_tokenizer("byte_level")
    model = tiny_model("llama", tokenizer)
    save_base(model, tokenizer, snapshot(PLAIN_MODEL))
    tokenizer.chat_template = "{{ messages[0].content }}"
    save_base(model, tokenizer, snapshot(CHAT_MODEL))
    save_base(tiny_bert(masked_tokenizer()), masked_tokenizer(), masked := snapshot(MASKED_MODEL))
    SentenceTransformer(masked).save(snapshot(ENCODER), create_model_card=False)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        yield


@pytest.fixture(scope="module")
def readers_files(hub_cache, tmp_path_factory):
    """The files that the pages speak of, and the packs that later guides take from earlier ones."""
    folder = tmp_path_factory.mktemp("reader")
    for seed, name in enumerate(["abstracts.txt", "new_abstracts.txt", "news.txt"]):
        documents = domain_documents(4 if seed else 40, seed)
        (folder / name).write_text("\n".join(text * 2 for text in documents), "utf-8")
    (folder / "glossary.csv").write_text("term,definition\nKestrel,The billing service\n")
    (folder / "more.csv").write_text("term,definition\nOsprey,The search service\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        run_command(f"sidevocab init {CHAT_MODEL} --terms glossary.csv --out packs/office")
        run_command(f"sidevocab build {CHAT_MODEL} abstracts.txt --out packs/biomed")
        run_command(f"sidevocab build {PLAIN_MODEL} abstracts.txt --merge-terms --out packs/short")
    return folder


@pytest.fixture
def follow(readers_files, tmp_path, monkeypatch):
    """Return a function that runs a page's code and commands in order, and returns its names."""
    monkeypatch.chdir(shutil.copytree(readers_files, tmp_path / "reader"))
    monkeypatch.setattr(sidevocab, "build", partial(sidevocab.build, tokens=TOKENS))

    def follow(page):
        text, names = PAGES[ROOT / page], {}
        for made_here in re.findall(r'(?:--out |save_pretrained\(")(packs/[\w-]+)', text):
            shutil.rmtree(made_here, ignore_errors=True)
        for language, code in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text):
            if language == "python":
                compiled = compile(code, page, "exec")
                if not NEEDS_A_SERVER.match(code):
                    exec(compiled, names)
            elif language == "csv":
                Path("glossary.csv").write_text(code, encoding="utf-8")
            else:
                for line in re.findall(r"(?m)^sidevocab .*", code):
                    run_command(line)
        return names

    return follow


def run_command(line):
    """Run a command. If it needs a server, only parse its arguments."""
    _, name, *arguments = shlex.split(line)
    if NEEDS_A_SERVER.match(line):
        get_command(cli.app).commands[name].make_context(name, arguments)
        return
    if name == "build":
        merges = "--merge-terms" in arguments or MASKED_MODEL in arguments
        arguments += ["--tokens", str(TOKENS), *(LOOSE_BUDGET if merges else [])]
    result = CliRunner().invoke(cli.app, [name, *arguments], catch_exceptions=False)
    # A random base learns too little to pass the checks.
    assert result.exit_code == (3 if name == "eval" else 0), f"{line}\n{result.output}"


def test_the_readme_runs_from_top_to_bottom(follow, capsys):
    vocab = follow("README.md")["vocab"]
    trained = {name: pack.trained for name, pack in vocab.packs.items()}
    assert trained == {"port": True, "it": True, "tags": False} and capsys.readouterr().out
    assert "Kestrel" in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("guide", GUIDES)
def test_a_guide_runs_from_top_to_bottom(guide, follow):
    follow(f"docs/{guide}.md")


def test_the_guides_name_only_options_that_exist():
    commands = get_command(cli.app).commands.values()
    known = {name for c in commands for p in c.params for name in p.opts + p.secondary_opts}
    of_other_tools = """--model_args --speculative-config --gpu-memory-utilization
        --language-model-only --nproc-per-node --multi_gpu""".split()
    for guide in [*GUIDES, "inputs"]:
        prose = re.sub(r"(?s)```.*?```", "", PAGES[ROOT / f"docs/{guide}.md"])
        assert set(re.findall(r"--\w[\w-]*", prose)) <= {*known, *of_other_tools}, guide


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


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    def anchors(path):
        headings = re.findall(r"(?m)^#+ (.*)", PAGES.get(path, ""))
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings}

    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
