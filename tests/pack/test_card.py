import shutil
from dataclasses import replace

import pytest
from drafts import exact_pack
from huggingface_hub import ModelCard
from models import FORMAT_1

from sidevocab import Pack, Term
from sidevocab.pack.card import SUMMARY_LABELS, summary


def edit_card(folder, old, new):
    text = (folder / "README.md").read_text(encoding="utf-8")
    assert old in text
    (folder / "README.md").write_text(text.replace(old, new, 1), encoding="utf-8")


def summary_with(name, **changes):
    """Summarise a released pack with some of its figures changed, by measure."""
    pack = Pack.from_pretrained(FORMAT_1 / name).rollback(1)
    (version,) = pack.versions
    measures = {key: version.training.held_out.model_copy(update=changes[key]) for key in changes}
    training = version.training.model_copy(update=measures)
    versions = (version.model_copy(update={"training": training}),)
    lines = summary(replace(pack, manifest=pack.manifest.model_copy(update={"versions": versions})))
    assert lines.keys() <= set(SUMMARY_LABELS)
    return lines


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_1 / "causal_pack", tmp_path / "pack")


@pytest.mark.parametrize("name", ["causal_pack", "masked_pack"])
def test_a_released_card_is_not_taken_for_an_edited_one(name):
    assert Pack.from_pretrained(FORMAT_1 / name).edited_card is None


def test_edits_survive_a_change_while_figures_and_terms_follow_it(folder, tmp_path):
    edit_card(folder, "library_name", "license: mit  # Agreed.\nlibrary_name")
    edit_card(folder, "- **Terms:**", "- **Owner:** Ward 4\n- **Terms:**")
    edit_card(folder, "## Use", "Not for diagnosis.\n\n## Use")
    smaller = Pack.from_pretrained(folder).remove_terms(["apixaban"]).erase_removed()
    smaller.save_pretrained(tmp_path / "other")
    assert ModelCard.load(tmp_path / "other" / "README.md").data.license == "mit"
    text = (tmp_path / "other" / "README.md").read_text(encoding="utf-8")
    assert all(edit in text for edit in ["# Agreed.", "**Owner:** Ward 4", "Not for diagnosis."])
    assert "**Terms:** 5 " in text and text.count("**Terms:**") == 1
    assert "apixaban" not in text and "Removed terms" not in text
    assert "**Out-of-domain loss:**" in text and "Ordinary text" not in text
    assert Pack.from_pretrained(tmp_path / "other").files() == smaller.files()


def test_a_save_keeps_the_edits_that_are_in_its_folder(folder, model, tokenizer):
    edit_card(folder, "## Use", "First note.\n## Use")
    loaded = Pack.from_pretrained(folder)
    edit_card(folder, "First note.", "Second note.")
    for pack in (loaded, Pack.from_terms(model, tokenizer, ["heparin"])):
        pack.save_pretrained(folder, overwrite=True)
        assert "Second note." in (folder / "README.md").read_text(encoding="utf-8")
    assert "heparin" in (folder / "README.md").read_text(encoding="utf-8")


def test_a_pack_of_another_kind_takes_nothing_from_an_unedited_card(folder, model, tokenizer):
    glossary = Pack.from_glossary(model, tokenizer, [Term("Kestrel", definition="one day")])
    for pack in (glossary, exact_pack(), Pack.from_terms(model, tokenizer, ["heparin"])):
        pack.save_pretrained(folder, overwrite=True)
        assert (folder / "README.md").read_bytes() == pack.files()["README.md"]


def test_an_edited_card_never_describes_the_pack_that_was_replaced(folder):
    edit_card(folder, "## Use", "A note.\n## Use")
    exact_pack().save_pretrained(folder, overwrite=True)
    text = (folder / "README.md").read_text(encoding="utf-8")
    assert "A note." in text and "apixaban" not in text and "one token" not in text


def test_a_card_names_no_base_but_that_of_its_pack(folder):
    local = Pack.from_pretrained(folder)
    base = local.manifest.base.model_copy(update={"name": "acme/base"})
    on_hub = replace(local, manifest=local.manifest.model_copy(update={"base": base}))
    for pack in (on_hub, local, on_hub):
        pack.save_pretrained(folder, overwrite=True)
        assert (folder / "README.md").read_bytes() == pack.files()["README.md"]
    edit_card(folder, "## Use", "A note.\n## Use")
    local.save_pretrained(folder, overwrite=True)
    text = (folder / "README.md").read_text(encoding="utf-8")
    assert "A note." in text and "acme/base" not in text and "base_model" not in text


def test_a_base_that_was_named_by_hand_stays(folder):
    edit_card(folder, "library_name", 'base_model: "acme/base"\nlibrary_name')
    Pack.from_pretrained(folder).save_pretrained(folder, overwrite=True)
    assert ModelCard.load(folder / "README.md").data.base_model == "acme/base"


def test_a_card_that_was_written_anew_is_left_alone(folder):
    (folder / "README.md").write_bytes(b"---\n: not YAML [\n---\nCaf\xe9")
    assert Pack.from_pretrained(folder).files()["README.md"] == b"---\n: not YAML [\n---\nCaf\xe9"


def test_a_few_masks_give_no_percentage():
    few = {"masked_tokens": 2, "masked_terms": 1, "term_accuracy": 100.0, "cost": 424.1}
    lines = summary_with("masked_pack", held_out=few, listed_terms=few)
    assert lines["Neighbours' loss"].startswith("unknown: too few tokens were masked (2). Check")
    assert lines["Masked terms predicted"] == "1 of 1, too few for a rate"
    assert "Read-only loss" not in lines and "424" not in str(lines)


@pytest.mark.parametrize(
    ("error", "shown"), [(0.0, "+4.0%, with an unknown error"), (0.03, "± 0.03)"), (0.31, "± 0.3)")]
)
def test_an_error_is_never_shown_as_zero(error, shown):
    lines = summary_with("causal_pack", held_out={"cost": 4.0, "cost_error": error})
    assert shown in lines["Bits per byte"]


def test_the_cost_on_ordinary_text_is_shown_however_few_terms_occur_there():
    lines = summary_with("causal_pack", ordinary={"cost": 1.7, "term_uses": 3})
    line = lines["Out-of-domain loss"]
    assert "+1.7%" in line and "few uses of terms (3)" in line
