from dataclasses import replace

import torch

from sidevocab import Pack, Term
from sidevocab.model.view import ModelView


def test_erased_text_leaves_other_terms_and_their_seeds(model, tokenizer, tmp_path, caplog):
    first = Pack.from_terms(model, tokenizer, ["Jane Müller", "AF", "warfarin"])
    holders = [
        Term("JMQ", full_form="Mrs JANE Mu\u0308ller"),
        Term("patient zero", similar=["jane müller's", "case"]),
        Term("AFib", similar=["chronic AF"]),
    ]
    bystander = Term("espresso", similar=["caffeine"])
    second = Pack.from_terms(model, tokenizer, [*holders, bystander])
    pack = Pack.merge([first, second]).remove_terms(["Jane Müller", "AF"])
    pack.erase_removed().save_pretrained(tmp_path)
    erased = Pack.from_pretrained(tmp_path)

    assert b"jane" not in b"".join(erased.files().values()).lower()
    assert [dict(term.related) for term in erased.terms] == [
        {},
        {},
        {"case": 1},
        {},
        {"caffeine": 1},
    ]
    assert erased.parts[1].stored["seeds"].any(1).tolist() == [False, False, False, True]
    assert "'JMQ', 'patient zero', 'AFib'" in caplog.text

    view = ModelView(model, tokenizer)
    plain = Pack.from_terms(model, tokenizer, [term.text for term in holders]).fold(view).inputs
    rows = erased.fold(view).inputs[-len(plain) - 2 :]
    torch.testing.assert_close(rows[:-2], plain, atol=1e-4, rtol=0)
    assert torch.equal(rows[-2:], pack.fold(view).inputs[-2:])


def test_a_term_that_was_added_again_isnt_erased_from_others(model, tokenizer):
    pack = Pack.from_terms(model, tokenizer, ["apixaban", Term("Eliquis", similar="apixaban")])
    again = pack.remove_terms(["apixaban"]).add_terms(model, tokenizer, ["apixaban"])
    assert again.erase_removed().terms == again.terms


def test_what_cant_be_erased_is_pointed_out(model, tokenizer, tmp_path, caplog):
    Pack.from_terms(model, tokenizer, ["Jane Doe", "Jane Doe has"]).save_pretrained(tmp_path)
    with (tmp_path / "README.md").open("a") as card:
        card.write("With thanks to Jane Doe.")
    Pack.from_pretrained(tmp_path).remove_terms(["Jane Doe"]).erase_removed()
    assert "'Jane Doe has'" in caplog.text and "README.md" in caplog.text


def test_a_term_is_removed_by_how_it_looks(model, tokenizer, tmp_path):
    pack = Pack.from_terms(model, tokenizer, ["warfarin", "Sjögren", "heparin", "aspirin"])
    stored = ["war\u200bfarin", "Sjo\u0308gren", "heparin", "hepa\u00adrin"]
    terms = tuple(replace(term, text=text) for term, text in zip(pack.terms, stored, strict=True))
    old = replace(pack, parts=(replace(pack.parts[0], terms=terms),))
    (tmp_path / "gone.txt").write_text("war\u200bfarin\nSjögren\n", encoding="utf-8")
    assert [term.text for term in old.remove_terms(tmp_path / "gone.txt").terms] == stored[2:]
    assert [term.text for term in old.remove_terms(["heparin"]).terms] == stored[:2]


def test_a_control_term_is_removed_only_by_its_exact_text(model, tokenizer):
    controls = [Term("[T]", control=True), Term("[T]\u200b", control=True)]
    pack = Pack.from_terms(model, tokenizer, controls)
    for gone, kept in (controls, controls[::-1]):
        assert [term.text for term in pack.remove_terms([gone.text]).terms] == [kept.text]
