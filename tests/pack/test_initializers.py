import pytest
import torch
from models import masked_tokenizer, real_tokenizer, tiny_model
from pypinyin import pinyin
from transformers import AutoModel, AutoModelForMaskedLM

import sidevocab
from sidevocab import Pack, SideVocabError, Term
from sidevocab.pack.account import Outcome

CHINESE = "google-bert/bert-base-chinese"


def first_rows(model, tokenizer, terms, **options):
    """Each term's row, for its form with a space before it."""
    pack = Pack.from_terms(model, tokenizer, terms, **options)
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(pack)
    ids = [vocab.tokenizer.encode(f" {t.text}", add_special_tokens=False) for t in pack.terms]
    rows = model.get_input_embeddings()(torch.tensor(ids))[:, 0]
    vocab.unwrap()
    return rows


def base_rows(model, tokenizer, text):
    return model.get_input_embeddings().weight[tokenizer.encode(text, add_special_tokens=False)]


def assert_near(actual, expected):
    assert (actual - expected).norm() <= 0.02 * expected.norm()


def test_each_plain_initialiser_gives_the_row_that_it_names(model, tokenizer):
    pieces, table = base_rows(model, tokenizer, " apixaban"), model.get_input_embeddings().weight
    one, day, saw = base_rows(model, tokenizer, " one day saw")
    term = Term("apixaban", similar={"one": 3, "day": 1}, full_form="saw")
    for initializer, expected in [
        ("pieces", pieces.mean(0)),
        ("weighted_pieces", pieces[0] / 4 + pieces[-1] / 2 + pieces.mean(0) / 4),
        ("similar", 0.75 * one + 0.25 * day),
        ("full_form", saw),
        ("mean", table.mean(0)),
        ("full_form=0.7, pieces=0.3", 0.7 * saw + 0.3 * pieces.mean(0)),
        (lambda term, sources: sources.row("day") * len(term.text), 8 * day),
        ({"full_form": 1, lambda *_: one: 1}, (saw + one) / 2),
    ]:
        assert_near(first_rows(model, tokenizer, [term], initializer=initializer)[0], expected)
    assert first_rows(model, tokenizer, [term], initializer="zeros").abs().max() < 1e-6


def test_noise_matches_the_table(model, tokenizer):
    table = model.get_input_embeddings().weight.data.add_(0.3)
    rows = first_rows(model, tokenizer, [f"drug{n}" for n in range(300)], initializer="noise")
    assert rows.mean().item() == pytest.approx(table.mean().item(), abs=0.01)
    assert rows.std(0).mean().item() == pytest.approx(table.std(0).mean().item(), rel=0.05)


def test_a_term_that_lacks_an_ingredient_starts_from_its_pieces(model, tokenizer):
    terms = [Term("apixaban", full_form="saw"), "warfarin"]
    rows = first_rows(model, tokenizer, terms, initializer="full_form")
    assert_near(rows[1], first_rows(model, tokenizer, ["warfarin"])[0])
    version = Pack.from_terms(model, tokenizer, terms, initializer="full_form").versions[0]
    assert version.initializer == "full_form (1), weighted_pieces (1)"


def test_added_terms_credit_the_adapter_in_place_of_a_mix_of_pieces(model, tokenizer):
    pack = Pack.from_terms(model, tokenizer, ["apixaban"])
    terms = [Term("heparin", full_form="saw"), "warfarin"]
    for initializer, expected in [
        ("auto", "adapter (2), full_form (1)"),
        ("pieces=0.3,full_form=0.7", "adapter=0.300 (2), full_form=0.700 (1)"),
    ]:
        grown = pack.add_terms(model, tokenizer, terms, initializer=initializer)
        assert grown.versions[1].initializer == expected


def test_what_the_model_expects_in_a_gap_gives_the_row(model, tokenizer):
    def expected(text):
        ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(text)]])
        logits = model(ids).logits[0, -1]
        logits[tokenizer.all_special_ids] = -torch.inf
        best = logits.topk(16)
        return best.values.softmax(0) @ model.get_input_embeddings()(best.indices)

    term, options = Term("apixaban", definition="not a day"), {"documents": ["we saw apixaban"]}
    for name, text in [("context", "we saw"), ("definition", "Definition: not a day\nTerm:")]:
        row = first_rows(model, tokenizer, [term], initializer=name, **options)[0]
        assert_near(row, expected(text))


@pytest.mark.parametrize(
    ("initializer", "message"),
    [
        ("peices", "weighted_pieces"),
        ("pieces=-1", "isn't an initializer"),
        ({}, "isn't an initializer"),
        ("context", "a corpus"),
        ("definition", "definitions"),
        (lambda *_: torch.zeros(3), "32 finite values"),
        (lambda *_: torch.full((32,), torch.nan), "32 finite values"),
    ],
)
def test_an_initialiser_that_cant_work_says_why(model, tokenizer, initializer, message):
    with pytest.raises(SideVocabError, match=message):
        Pack.from_terms(model, tokenizer, ["apixaban"], initializer=initializer)


@pytest.fixture(scope="module")
def chinese():
    tokenizer = real_tokenizer(CHINESE)
    return tiny_model("bert", tokenizer, auto=AutoModel), tokenizer


@pytest.mark.downloads
@pytest.mark.parametrize(
    "line", [None, "U+4DAE\t䶮\t⿱龙天[GT]\t⿱龍天", "䶮:d(龙,37001)\n37001:r(天)", "䶮 龙 天"]
)
def test_a_han_character_starts_from_its_components(chinese, tmp_path, line):
    path = line and tmp_path / "ids.txt"
    if path:
        path.write_text(f"# 字 comes apart\n{line}\n", encoding="utf-8")
    rows = first_rows(*chinese, ["䶮", "刘䶮"], initializer="components", decomposition=path)
    assert_near(rows[0], base_rows(*chinese, "龙天").mean(0))
    assert_near(rows[1], (base_rows(*chinese, "刘")[0] + rows[0]) / 2)


@pytest.mark.downloads
def test_a_han_character_starts_from_its_sound(chinese):
    row = first_rows(*chinese, ["㵘"], initializer="pronunciation")[0]
    alike = [c for c in chinese[1].get_vocab() if len(c) == 1 and pinyin(c) == [["màn"]]]
    assert "慢" in alike
    assert_near(row, base_rows(*chinese, "".join(alike)).mean(0))


def test_terms_without_pieces_get_sound_and_distinct_rows():
    tokenizer = masked_tokenizer()
    model = tiny_model("bert", tokenizer, auto=AutoModelForMaskedLM)
    rows = first_rows(model, tokenizer, ["🩺", "💊", "ሰላም", "ቤት"])
    typical = model.get_input_embeddings().weight.norm(dim=1).mean()
    assert ((rows.norm(dim=1) / typical).log().abs() < 1).all()
    assert torch.pdist(rows).min() > 0.3 * typical
    assert_near(rows[1], first_rows(model, tokenizer, ["pill"])[0])


def test_every_listed_term_is_accounted_for():
    tokenizer = masked_tokenizer()
    model = tiny_model("bert", tokenizer, auto=AutoModelForMaskedLM)
    pack = Pack.from_terms(model, tokenizer, ["Sjögren", "day", "SJOGREN", "a [SEP] b", "\u200b"])
    assert [(entry.outcome, entry.detail[:10]) for entry in pack.account] == [
        (Outcome.ADDED, ""),
        (Outcome.ONE_TOKEN, ""),
        (Outcome.DUPLICATE, "as Sjögren"),
        *[(Outcome.UNSPELLABLE, "it holds a")] * 2,
    ]
    grown = pack.add_terms(model, tokenizer, ["sjogren", "apixaban"])
    assert [entry.outcome for entry in grown.account] == [Outcome.IN_THE_PACK, Outcome.ADDED]
