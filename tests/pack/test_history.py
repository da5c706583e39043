"""Growing, shrinking, merging and rolling back packs, and the compact tables."""

import pytest
import torch
from models import COMMON, QUICK, domain_documents, sentences, tiny_model, tiny_tokenizer
from scoring import bits

import sidevocab
from sidevocab import Pack, SideVocabError, Term
from sidevocab.errors import PackError, UnknownIdError, WrongBaseError
from sidevocab.pack.history import PackDiff
from sidevocab.readers.corpus import Corpus

TEXT = "we saw apixaban and warfarin for atrial fibrillation"
LEGAL = sentences([*COMMON, "estoppel", "habeas corpus", "apixaban"], 40)


def build(documents, **changes):
    tokenizer = tiny_tokenizer("byte_level")
    model = tiny_model("llama", tokenizer)
    return sidevocab.build(model, tokenizer, documents, progress=False, **QUICK | changes)


@pytest.fixture(scope="module", params=["full", "clusters", "none"])
def built(request):
    return build(domain_documents(40), table=request.param)


@pytest.fixture
def outputs(model, tokenizer):
    @torch.no_grad()
    def outputs(*packs, text=TEXT):
        vocab = sidevocab.wrap(model, tokenizer)
        vocab.use(*(vocab.load(pack, str(number)) for number, pack in enumerate(packs)))
        ids = vocab.tokenizer.encode(text)
        logits = model(torch.tensor([ids])).logits[0]
        vocab.unwrap()
        return ids, logits

    return outputs


def reopened(pack, tmp_path):
    pack.save_pretrained(tmp_path / "pack", overwrite=True)
    return Pack.from_pretrained(tmp_path / "pack")


def test_every_table_trains(built):
    assert built.manifest.training.held_out.cost < 0 and built.trained


def test_added_terms_leave_the_old_ones_and_roll_back(model, tokenizer, built, outputs, tmp_path):
    grown = built.add_terms(model, tokenizer, [Term("warfarin", similar=["apixaban"]), "heparin"])
    grown = reopened(grown, tmp_path)
    assert grown.terms[:-2] == built.terms and "2 of them untrained" in repr(grown)
    (old_ids, old), (new_ids, new) = (outputs(p, text="we saw apixaban") for p in (built, grown))
    assert old_ids == new_ids and new.softmax(-1)[:, old.shape[1] :].sum(-1).max() < 0.001
    torch.testing.assert_close(new[:, : old.shape[1]], old)
    assert len(outputs(grown)[0]) < len(outputs(built)[0])

    first, second = grown.versions
    assert second.ids == (first.ids[1], first.ids[1] + 4) and "similar (1)" in second.initializer
    assert grown.rollback(1).files() == built.files()
    assert vars(PackDiff.between(built, grown)) == {
        "added": ["warfarin", "heparin"],
        "removed": [],
        "renumbered": [],
        "retrained": [],
    }


def test_a_removed_term_keeps_its_ids_until_it_is_erased(model, tokenizer, built, tmp_path):
    gone = [term.text for term in built.terms if "apixaban" in term.text]
    smaller = reopened(built.remove_terms(gone), tmp_path)
    assert reopened(smaller.rollback(1), tmp_path).files() == built.files()
    assert PackDiff.between(built, smaller) == PackDiff([], gone, [], [])

    old_ids = built.tokenizer(tokenizer).encode("apixaban")
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(smaller)
    assert vocab.tokenizer.encode("apixaban") == tokenizer.encode("apixaban")
    assert vocab.tokenizer.decode(old_ids) == "apixaban"
    assert model(torch.tensor([old_ids])).logits.softmax(-1)[..., old_ids].max() == 0

    erased = reopened(smaller.erase_removed(), tmp_path)
    assert erased.terms == smaller.terms and b"apixaban" not in b"".join(erased.files().values())
    vocab.unload("default")
    vocab.load(erased)
    with pytest.raises(UnknownIdError):
        vocab.tokenizer.decode(old_ids)
    with pytest.raises(PackError, match="erased"):
        erased.rollback(1)
    assert erased.add_terms(model, tokenizer, ["apixaban"]).terms[-1].text == "apixaban"


def test_a_merged_pack_does_what_the_stack_does(model, tokenizer, built, outputs, tmp_path):
    other = Pack.from_terms(model, tokenizer, ["heparin", "apixaban", "warfarin"])
    other = other.remove_terms(["heparin"])
    merged = reopened(Pack.merge([built, other]), tmp_path)
    (ids, logits), (stacked_ids, stacked) = outputs(merged), outputs(built, other)
    assert ids == stacked_ids and merged.terms == (*built.terms, other.terms[-1])
    torch.testing.assert_close(logits, stacked)
    assert merged.rollback(1).files() == built.files()
    assert PackDiff.between(other, merged).retrained == ["apixaban"]


def test_new_text_trains_new_terms_beside_the_old(model, tokenizer, built, tmp_path):
    smaller = built.remove_terms([built.terms[1]])
    grown = reopened(build(LEGAL, extend=smaller, size=4, max_cost=50, tokens=5000), tmp_path)
    assert grown.rollback(2).files() == smaller.files() and grown.trained
    assert "habeas corpus" in [term.text for term in grown.terms[len(smaller.terms) :]]

    vocab, held_out = sidevocab.wrap(model, tokenizer), Corpus.split(LEGAL).held_out
    vocab.load(grown)
    total = sum(bits(model, [1], vocab.tokenizer.encode(text)) for text in held_out)
    bits_per_byte = total / len("".join(held_out).encode())
    assert grown.manifest.training.held_out.pack_bits_per_byte == pytest.approx(
        bits_per_byte, abs=3e-3
    )


def test_compact_tables_are_smaller(model, tokenizer):
    sizes = []
    for table in ("full", "clusters", "none"):
        pack = Pack.from_terms(model, tokenizer, [f"drug{n}" for n in range(999)], table=table)
        sizes.append(sum(t.numel() for n, t in pack.parts[0].stored.items() if "table" in n))
    assert sizes[0] > 3 * sizes[1] and sizes[2] == 0


def test_changes_that_cant_be_made_are_explained(model, tokenizer):
    pack = Pack.from_terms(model, tokenizer, ["apixaban", "warfarin"])
    stranger = tiny_model("llama", tokenizer, seed=1)
    for call, error, message in [
        (lambda: pack.remove_terms(["heparin"]), SideVocabError, "no term 'heparin'"),
        (lambda: pack.remove_terms(pack.terms), SideVocabError, "leave at least one"),
        (lambda: pack.add_terms(model, tokenizer, ["apixaban"]), SideVocabError, "already in"),
        (lambda: pack.add_terms(stranger, tokenizer, ["heparin"]), WrongBaseError, "other weights"),
        (lambda: pack.rollback(2), PackError, "has 1 to 1"),
        (lambda: Pack.merge([pack, "folder"]), PackError, "list of packs"),
        (lambda: Pack.merge([pack] * 65), PackError, "At most 64"),
        (
            lambda: Pack.merge([pack, Pack.from_terms(stranger, tokenizer, ["heparin"])]),
            WrongBaseError,
            "other weights",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_training_ends_the_way_back(model, tokenizer, tmp_path):
    vocab = sidevocab.wrap(model, tokenizer)
    pack = Pack.from_terms(model, tokenizer, ["apixaban"])
    vocab.load(pack, "earlier")
    vocab.load(Pack.merge([pack, pack]), is_trainable=True)
    next(vocab.parameters()).data += 0.1
    tuned = reopened(vocab.packs["default"], tmp_path)
    assert [version.change for version in tuned.versions] == ["added", "added", "tuned"]
    with pytest.raises(PackError, match="Training has since"):
        tuned.rollback(2)


def test_a_meaning_for_a_token_of_the_pack_is_an_addition(model, tokenizer):
    glossary = Pack.from_glossary(model, tokenizer, [Term("Kestrel", definition="one day")])
    pack = Pack.merge([Pack.from_terms(model, tokenizer, ["Falcon"]), glossary])
    grown = pack.add_terms(model, tokenizer, [Term("Falcon", definition="we saw it")])
    assert PackDiff.between(pack, grown) == PackDiff(["Falcon"], [], [], [])
