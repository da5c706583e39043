import io
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from drafts import exact_pack
from models import (
    QUICK,
    domain_documents,
    masked_tokenizer,
    save_base,
    tiny_model,
    tiny_tokenizer,
    with_bias,
)
from transformers import AutoModelForMaskedLM

import sidevocab
from sidevocab import Pack, cli
from sidevocab.building import drafter
from sidevocab.building.merged.causal import Distillation
from sidevocab.cli import demo
from sidevocab.pack.weights import StoredDrafter

QUICKLY = ["--merge-terms", "--tokens", "3000", "--size", "30", "--max-ordinary-cost", "50"]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    tokenizer = tiny_tokenizer("byte_level")
    model = tiny_model("llama", tokenizer)
    model.save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    Pack.from_terms(model, tokenizer, ["apixaban", "[red]x[/red]"]).save_pretrained(folder / "pack")
    tokenizer = masked_tokenizer()
    model = tiny_model("bert", tokenizer, auto=AutoModelForMaskedLM, pad_token_id=0)
    for name, saved in {"encoder": model, "headless": model.bert}.items():
        saved.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    Pack.from_terms(model, tokenizer, ["apixaban"]).save_pretrained(folder / "cloze")
    (folder / "corpus.txt").write_text("\n\n".join(d * 2 for d in domain_documents(40)), "utf-8")
    (folder / "short.txt").write_text("One line.")
    (folder / "empty.txt").touch()
    return folder


@pytest.fixture
def run(prepared, tmp_path, monkeypatch, capsys):
    """Run a command in a copy of the prepared folder. Gives its exit value and its output."""
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "work"))
    monkeypatch.setenv("HOME", str(tmp_path / "work"))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["sidevocab", *arguments])
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        return exit_.value.code, capsys.readouterr().out

    return run


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_removed_terms_can_be_erased_later(run):
    Path("gone.txt").write_text("apixaban")
    in_place = "pack", "--out", "pack", "--overwrite"
    assert "--terms" in run("remove", *in_place)[0]
    assert run("remove", *in_place, "--terms", "gone.txt")[0] == 0
    assert "apixaban" in Path("pack/terms.jsonl").read_text()
    assert run("remove", *in_place, "--erase")[0] == 0
    assert "apixaban" not in Path("pack/terms.jsonl").read_text()


def test_from_a_corpus_to_generated_text(run):
    # A random base never spells a term, so a faithful pack would write none either.
    build = "build base corpus.txt --out packs/new --no-fidelity".split()
    code, report = run(*build, *QUICKLY)
    held_out = Pack.from_pretrained("packs/new").manifest.training.held_out
    assert code == 0 and list(Path("packs").iterdir()) == [Path("packs/new")]
    assert f"{held_out.tokens_saved:.1f}%" in report and re.search(r"Pack size +0\.\d\d MB", report)
    assert f"{held_out.base_bits_per_byte:.3f} -> {held_out.pack_bits_per_byte:.3f}" in report

    assert "renal artery stenosis" in run("inspect", "packs/new", "--terms", "30")[1]
    options = "--model base --temperature 1 --seed 1".split()
    sample = ["generate", "packs/new", "we saw", *options]
    code, text = run(*sample)
    assert code == 0 and text.startswith("we saw") and "⟦" in text
    assert run(*sample, "--no-mark")[1] == text.replace("⟦", "").replace("⟧", "")
    code, text = run(*sample, "--read-only")
    assert code == 0 and len(text) > len("we saw\n") and "⟦" not in text


def test_from_a_corpus_to_a_filled_mask(run):
    code, report = run(
        "build", "encoder", "corpus.txt", "--out", "new", *QUICKLY, "--max-cost", "50"
    )
    assert code == 0 and re.search(r"Unknown tokens +\d+ -> 0", report)
    options = "--model encoder --top 30 --terms-only".split()
    code, table = run("fill", "new", "we saw [MASK] for <mask>", *options)
    assert code == 0 and table.count("⟦apixaban⟧") == 2 and "Mask 2" in table


def test_a_checkpoint_without_its_head_gets_an_untrained_pack(run):
    Path("terms.txt").write_text("rivaroxaban\n")
    assert run("init", "headless", "--terms", "terms.txt", "--out", "new")[0] == 0
    assert "⟦rivaroxaban⟧" in run("fill", "new", "[MASK]", "--model", "encoder", "--terms-only")[1]


def test_a_checkpoint_without_its_head_is_built_on_and_evaluated(run):
    Path("terms.txt").write_text("apixaban\n")
    build = "build headless corpus.txt --terms terms.txt --keep-terms --tokens 1000 --out new"
    code, report = run(*build.split())
    assert code == 0 and "a cosine of" in report
    assert "bare terms" in run(*"eval new corpus.txt --model headless --passages 2".split())[1]
    code, table = run(*"nearest new apixaban --model headless --top 3".split())
    assert code == 0 and len(table.splitlines()) == 4


def test_ctrl_c_never_replaces_a_finished_pack_and_resume_does(run, monkeypatch):
    command, before = ["build", "base", "corpus.txt", "--out", "pack", "--overwrite"], snapshot()
    with monkeypatch.context() as patch:
        patch.setattr(Distillation, "step", lambda *_: signal.raise_signal(signal.SIGINT))
        assert run(*command, *QUICKLY)[0] == 130
    assert before.items() < snapshot().items() and "--resume" in run(*command, *QUICKLY)[0]
    assert run(*command, *QUICKLY, "--resume")[0] == 0
    assert Pack.from_pretrained("pack").trained and snapshot().keys() == before.keys()


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_while_the_drafter_trains_keeps_the_finished_terms(run, monkeypatch, presses):
    def press_ctrl_c(*arguments):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)

    command = "build", "base", "corpus.txt", "--out", "pack", "--overwrite", *QUICKLY
    with monkeypatch.context() as patch:
        patch.setattr(drafter, "optimizer_step", press_ctrl_c)
        assert run(*command)[0] == 130
    stopped = Pack.from_pretrained("pack")
    assert stopped.manifest.training.completed and not stopped.manifest.drafting.completed
    monkeypatch.delattr(Distillation, "step")  # The terms aren't trained again.
    assert run(*command, "--resume")[0] == 0
    finished = Pack.from_pretrained("pack")
    assert finished.terms == stopped.terms and not finished.interrupted


def test_a_finished_build_replaces_a_pack_though_it_extends_an_interrupted_one(run, monkeypatch):
    build = "build", "base", "--tokens", "1000"
    with monkeypatch.context() as patch:
        patch.setattr(drafter, "optimizer_step", lambda *_: signal.raise_signal(signal.SIGINT))
        assert run(*build, "corpus.txt", "--exact", "--out", "stopped")[0] == 130
    Path("glossary.csv").write_text("term,definition\nKestrel,the day that they had one\n")
    options = "--terms", "glossary.csv", "--extend", "stopped", "--out", "pack", "--overwrite"
    assert run(*build, *options)[0] == 0
    assert [term.text for term in Pack.from_pretrained("pack").terms] == ["Kestrel"]


def test_a_build_whose_folder_is_taken_meanwhile_is_not_lost(run, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(Distillation, "step", lambda *_: Path("new").write_text("mine"))
    error, _ = run("build", "base", "corpus.txt", "--out", "new", *QUICKLY)
    assert Pack.from_pretrained(re.search(r"pack is in (\S+)", error)[1]).trained
    assert Path("new").read_text() == "mine" and Path("new.resume").exists()


def test_a_build_that_meets_a_full_disk_is_saved_on_resuming(run, monkeypatch, tmp_path):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    command = "build", "base", "corpus.txt", "--out", "new", *QUICKLY
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path))
        patch.setattr(os, "fsync", disk_full)
        assert re.search("No space.*--resume", run(*command)[0])
    monkeypatch.delattr(Distillation, "step")  # Nothing is trained again.
    assert run(*command, "--resume")[0] == 0
    assert Pack.from_pretrained("new").trained and not Path("new.resume").exists()


def test_from_python_the_state_lasts_until_the_pack_is_saved(run):
    vocab = sidevocab.from_pretrained("pack", "base")
    model, tokenizer = vocab.unwrap(), vocab.tokenizer.base_tokenizer
    documents = sidevocab.read_documents("corpus.txt")
    pack = sidevocab.build(model, tokenizer, documents, state_file="~/new/state", **QUICK)
    with pytest.raises(sidevocab.SideVocabError):
        pack.save_pretrained("base")
    assert Path("new/state").exists()
    pack.remove_terms(pack.terms[:1]).save_pretrained("~/new")
    assert {path.name for path in Path("new").iterdir()} == pack.files().keys()


@pytest.mark.parametrize(
    "command",
    [
        "mine base corpus.txt --out corpus.txt",
        "mine base link.txt --out corpus.txt",
        "mine base hard.txt --out=~/base/../corpus.txt",
        "mine base short.txt --ordinary ~/corpus.txt --out corpus.txt",
        "mine base linked --out notes/g.csv",
        "mine base - --out corpus.txt",
        "init base --terms notes/g.csv --account linked/notes/g.csv --out new",
        "init base --terms pack/terms.jsonl --out pack",
        "build base notes --account notes/g.csv --out new",
        "build base pack/README.md --out pack",
        "add pack --terms short.txt --decomposition notes/g.csv --account notes/g.csv --out new",
        "remove pack --terms pack/terms.jsonl --out pack",
        "eval pack corpus.txt --model base --out base/config.json",
        "mend pack r.json --how retrain --text pack --out pack",
    ],
)
def test_no_command_replaces_its_own_input(run, command, monkeypatch):
    Path("notes").mkdir()
    Path("notes/g.csv").write_text("term\nheparin\n")
    Path("linked").mkdir()
    Path("linked/notes").symlink_to("../notes")
    Path("link.txt").symlink_to("corpus.txt")
    os.link("corpus.txt", "hard.txt")
    before = snapshot()
    with Path("corpus.txt").open() as redirected:
        monkeypatch.setattr(sys, "stdin", redirected)
        assert "would replace what is read" in run(*command.split(), "--overwrite")[0]
    assert snapshot() == before


def test_what_a_file_manager_left_blocks_no_overwrite(run):
    Path("plain").mkdir()
    for out, command in [
        ("pack", "rollback pack 1 --overwrite"),
        ("plain", "export cloze --model=~/encoder"),
        ("plain", "export cloze --model=~/encoder --overwrite"),
    ]:
        for name in (".DS_Store", "._pack.json", "Thumbs.db", "desktop.ini"):
            Path(out, name).touch()
        assert run(*command.split(), "--out", out)[0] == 0


@pytest.mark.parametrize(
    "command",
    [
        "inspect han --all",
        "inspect han",
        "diff pack han",
        "tokenize han 心肌梗死 --model base",
        "generate han 心肌梗死 --model base --max-new-tokens 2",
        "mine base corpus.txt --out 心.csv",
        "add han --terms han.txt --model base --out 心",
    ],
)
def test_a_pipe_in_a_legacy_encoding_gets_escapes(run, command, monkeypatch):
    Path("han.txt").write_text("心肌梗死\n", "utf-8")
    run(*"init base --terms han.txt --out han".split())
    Path("han.txt").write_text("心肌梗死\nheparin\n", "utf-8")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252"))
        assert run(*command.split())[0] == 0
    pipe.flush()
    assert b"\\u5fc3" in pipe.buffer.getvalue()


@pytest.mark.parametrize(("column", "header"), [("brand", "term,brand\n"), ("2", "")])
def test_every_command_with_terms_takes_their_column(run, column, header):
    Path("g.csv").write_text(f"{header}heparin,Eliquis\n")
    for command, expected in [
        ("init base --out a", ["Eliquis"]),
        ("build base --merge-terms --tokens 1000 --out b", ["Eliquis"]),
        ("add pack --model base --out c", ["apixaban", "[red]x[/red]", "Eliquis"]),
        ("remove c --out d", ["apixaban", "[red]x[/red]"]),
    ]:
        assert run(*command.split(), "--terms", "g.csv", "--terms-column", column)[0] == 0
        assert [term.text for term in Pack.from_pretrained(command[-1]).terms] == expected


def test_what_a_reader_skips_reaches_the_terminal_as_text(run, monkeypatch):
    Path("notes").mkdir()
    shutil.copy("corpus.txt", "notes")
    Path("notes/[red]\x1b[2J.pdf").touch()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal := io.StringIO())
        assert run(*"mine base notes --out terms.csv".split())[0] == 0
    assert "[red]\\x1b[2J.pdf" in terminal.getvalue() and "\x1b" not in terminal.getvalue()


def test_init_makes_a_pack_that_says_it_is_untrained(run):
    Path("terms.txt").write_text("rivaroxaban\n")
    code, report = run("init", "base", "--terms", "terms.txt", "--out", "pack", "--overwrite")
    assert code == 0 and "untrained" in report
    assert re.search(r"untrained.*rivaroxaban", run("inspect", "pack")[1], re.DOTALL)


def test_anywhere_has_listed_terms_match_inside_words(run):
    Path("terms.txt").write_text("ATG\n")
    assert run("init", "base", "--terms", "terms.txt", "--out", "kmers", "--anywhere")[0] == 0
    assert "⟦ATG⟧" in run("tokenize", "kmers", "CATGC", "--model", "base")[1]


def test_tokenize_shows_both_sides_and_keeps_text_as_text(run):
    code, table = run("tokenize", "pack", "we saw apixaban [red]x[/red]\x1b[2J", "--model", "base")
    base, pack = map(int, re.findall(r"(\d+) tokens", table))
    assert code == 0 and pack == 9 and base > 20
    assert "⟦apixaban⟧" in table and "⟦[red]x[/red]⟧" in table and "\x1b" not in table


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("build base missing.txt --out new", "missing.txt doesn't exist"),
        ("build base empty.txt --out new", "corpus is empty"),
        ("build base short.txt --out new", "too few"),
        ("build ./no/such/model corpus.txt --out new", "Can't load the model"),
        ("build pack corpus.txt --out new", "Can't load the model"),
        ("build base corpus.txt --out base --overwrite", "something other than a pack"),
        ("build base corpus.txt --out pack", "--overwrite"),
        ("build base corpus.txt --out new --size 0", "size=0"),
        ("build base corpus.txt --out new --resume", "to resume from"),
        ("build base corpus.txt --out new --terms empty.txt", "empty.txt is empty"),
        ("build base corpus.txt --out=~/base", "something other than a pack"),
        ("generate pack caf\udce9 --model base", "UTF-8"),
        ("eval pack corpus.txt --model base --out pack/r.html", "shipped with a pack"),
        ("mine base corpus.txt --out pack/terms.csv", "shipped with a pack"),
        ("inspect base", "isn't a pack"),
        ("generate pack hello", "--model"),
        ("generate cloze hello --model encoder", "Use fill"),
        ("fill pack [MASK] --model base", "Use generate"),
        ("fill cloze hello --model encoder", "no mask"),
        ("nearest pack warfarin --model base", "No active pack has"),
        ("generate pack hello --model base --chat", "chat template"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(run, command, message):
    before = snapshot()
    error, output = run(*command.split())
    assert error.startswith("Error: ") and message in error and "\n" not in error
    assert not output and snapshot() == before


def test_truncated_weights_of_a_base_get_a_message(run):
    Path("base/model.safetensors").write_bytes(b"\0" * 20)
    assert "Can't load the model" in run("generate", "pack", "hello", "--model", "base")[0]


def test_help_needs_no_heavy_import():
    command = [sys.executable, "-X", "importtime", "-m", "sidevocab", "build", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "transformers", "numpy"}


def test_the_version_is_printed(run):
    assert run("--version") == (0, f"sidevocab {sidevocab.__version__}\n")


def test_generate_takes_a_checkpoint_but_none_of_the_options_that_it_brings(run):
    sidevocab.from_pretrained("pack", "base").model.save_pretrained("checkpoint")
    command = "generate checkpoint hello --model base --max-new-tokens 3".split()
    assert run(*command)[0] == 0
    assert "its saved options" in run(*command, "--read-only")[0]


def test_the_demo_builds_two_packs_and_asks_each(run, monkeypatch):
    tokenizer = tiny_tokenizer("byte_level")
    tokenizer.chat_template = "{{ messages[0].content }}"
    save_base(tiny_model("llama", tokenizer), tokenizer, "chat")
    monkeypatch.setattr(demo, "MODEL", "chat")
    code, output = run("demo", "--out", "first")
    assert code == 0 and output.count(demo.QUESTION) == 3 and output.count(" MB)") == 2
    assert Pack.from_pretrained("first").terms[0].gloss == demo.GLOSSARIES["harbour"][0].gloss


def test_a_glossary_is_a_pack_at_once_unless_tokens_are_asked_for(run):
    Path("glossary.csv").write_text("term,definition\nKestrel,renal artery stenosis\n")
    assert run("init", "base", "--terms", "glossary.csv", "--out", "meant")[0] == 0
    assert "renal artery stenosis" in run("inspect", "meant", "--all")[1]
    assert "meaning of Kestrel" in run("tokenize", "meant", "a Kestrel", "--model", "base")[1]
    code, output = run("eval", "meant", "--model", "base")
    assert code == 3 and "with them pasted in" in output and "⟦Kestrel⟧" in output
    assert run("init", "base", "--terms", "glossary.csv", "--out", "one", "--merge-terms")[0] == 0
    assert not Pack.from_pretrained("one").terms[0].meaning


def test_from_a_mined_list_through_versions_and_back(run):
    code, report = run("mine", "base", "corpus.txt", "--out", "terms.csv", "--size", "3")
    assert code == 0 and re.search(r"Tokens per word +\d", report) and "renal" in report
    with Path("terms.csv").open("a", encoding="utf-8") as terms:
        terms.write("apixaban\n=cmd|' /C calc'!A0\n")
    code, report = run(*"add pack --terms terms.csv --model base --out v2 --account a.csv".split())
    assert code == 0 and "left out: already in the pack ('apixaban'" in report
    assert "\n'=cmd" in Path("a.csv").read_text(encoding="utf-8")

    Path("gone.txt").write_text("apixaban")
    assert run(*"remove v2 --terms gone.txt --out v2 --overwrite".split())[0] == 0
    assert re.search(
        r"Added: \d\n.*  renal.*Removed: 1\n  apixaban", run("diff", "pack", "v2")[1], re.S
    )
    assert re.search(r"3 +removed 1 terms", run("inspect", "v2")[1])
    assert "apixaban" in run("inspect", "v2", "--all")[1].splitlines()
    assert run("rollback", "v2", "1", "--out", "v1")[0] == 0
    assert "the same terms" in run("diff", "pack", "v1")[1]
    assert run("merge", "v2", "pack", "--out", "both")[0] == 0
    assert "⟦apixaban⟧" in run("tokenize", "both", "apixaban", "--model", "base")[1]


def test_a_list_alone_extends_a_pack(run):
    Path("terms.txt").write_bytes("Sjögren\n".encode("cp1252"))
    command = "build base --terms terms.txt --extend pack --out new --tokens 2000".split()
    command.append("--merge-terms")
    assert "--encoding" in run(*command)[0]
    code, report = run(*command, "--encoding", "cp1252", "--table", "none")
    assert code == 0 and "2 of its terms are untrained" in report and "1 added" in report


def test_eval_gates_a_release_and_mend_and_export_follow(run):
    Path("ordinary.txt").write_text("we saw apixaban one day " * 8)
    command = "eval pack corpus.txt --model base --passages 24 --out r.json --out r.html".split()
    code, table = run(*"eval pack short.txt --model base --passages 1".split())
    assert code == 3 and table.startswith("The pack hasn't passed") and "FAIL" not in table
    code, table = run(*command)
    assert table.startswith("The pack passed")
    assert code == 0 and re.search(r"Bits per byte, domain +\d.*pass +Ordinary", table, re.S)
    assert "--overwrite" in run(*command)[0]
    with_bias(Pack.from_pretrained("pack"), 30).save_pretrained("pack", overwrite=True)
    code, table = run(*command, "--overwrite", "--ordinary", "ordinary.txt")
    assert code == 3 and "FAIL" in table
    assert sidevocab.Report.load("r.json").poor_terms == ["apixaban"]
    assert run(*"mend pack r.json --how prune --out new".split())[0] == 0
    assert [term.text for term in Pack.from_pretrained("new").terms] == ["[red]x[/red]"]
    code, report = run(*"export cloze --model encoder --out plain".split())
    assert code == 0 and "is equal to the wrapped model" in report


def test_diff_sees_a_retrained_drafter(run):
    pack = exact_pack()
    stored = {**pack.drafter.stored, "bias": pack.drafter.stored["bias"] + 1}
    pack.save_pretrained("old")
    replace(pack, drafter=StoredDrafter(stored)).save_pretrained("new")
    assert run("diff", "old", "new")[1] == "The drafters have different weights.\n"
    assert "the same terms" in run("diff", "old", "old")[1]


def test_a_mount_point_is_refused_before_the_build(run, monkeypatch):
    Path("volume").mkdir()
    monkeypatch.setattr(os.path, "ismount", lambda path: path.name == "volume")
    monkeypatch.setattr(sidevocab, "build", None)
    assert "mount point" in run(*"build base corpus.txt --out volume".split())[0]
