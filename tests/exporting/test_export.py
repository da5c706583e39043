import sys
import unicodedata

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import SMOL, domain_documents, masked_tokenizer, real_tokenizer, tiny_model, with_bias
from tokenizers import Regex, normalizers
from torch.overrides import TorchFunctionMode
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

import sidevocab
from sidevocab import Pack, Term
from sidevocab.errors import ExportError
from sidevocab.exporting.tokenizer import plain_tokenizer
from sidevocab.terms import WORD_CHARACTER, starts_word

TERMS = [
    "apixaban",
    "atrial fibrillation",
    "fibrillation",
    "new atrial fibrillation",
    "Sjögren's",
    "心肌",
    "心肌梗死",
    "gone",
]
TEXT = "we saw apixaban[TRADE] for atrial fibrillation, 心肌梗死"


def pack_for(model, tokenizer, lift=12):
    pack = Pack.from_terms(model, tokenizer, [*TERMS, Term("[TRADE]", control=True)])
    return with_bias(pack, lift).remove_terms(["gone"])


def with_offsets(model):
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.uniform_(0.1, 0.5)
    return model


@pytest.mark.parametrize("model_type", ["gpt2", "phi", "bert"])
def test_where_the_format_allows_the_export_is_equal(model_type, tokenizer, tmp_path):
    auto = AutoModelForMaskedLM if model_type == "bert" else AutoModelForCausalLM
    tokenizer = masked_tokenizer() if model_type == "bert" else tokenizer
    model = with_offsets(
        tiny_model(model_type, tokenizer, auto=auto, vocab_size=len(tokenizer) + 3)
    )
    pack = pack_for(model, tokenizer)
    assert sidevocab.export(model, tokenizer, pack, tmp_path / "out").is_exact

    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(pack)
    plain, ids = AutoTokenizer.from_pretrained(tmp_path / "out"), vocab.tokenizer.encode(TEXT)
    assert plain.encode(TEXT) == ids
    assert plain.decode(ids, skip_special_tokens=True) == vocab.tokenizer.decode(
        ids, skip_special_tokens=True
    )
    odds = [
        m(torch.tensor([ids])).logits.softmax(-1)
        for m in (model, auto.from_pretrained(tmp_path / "out"))
    ]
    torch.testing.assert_close(*odds, atol=1e-5, rtol=0)


def test_without_a_bias_it_is_close_or_leaves_nothing(model, tokenizer, tmp_path):
    """After an RMSNorm, a bias can be folded in only as far as the states share a direction."""
    with pytest.raises(ExportError, match="KL divergence"):
        sidevocab.export(model, tokenizer, pack_for(model, tokenizer, 6), tmp_path / "out")
    assert not list(tmp_path.iterdir()) and not hasattr(model, "sidevocab")

    model.model.embed_tokens.weight.data[:, 0] += 10
    pack = pack_for(model, tokenizer)
    comparison = sidevocab.export(model, tokenizer, pack, tmp_path / "out", domain_documents())
    assert not comparison.is_exact and 0 < comparison.divergence < 0.01


def test_an_export_whose_logits_are_nan_is_refused(model, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("sidevocab.exporting.model._bias_direction", lambda *_: torch.nan)
    with pytest.raises(ExportError, match="KL divergence of inf"):
        sidevocab.export(model, tokenizer, pack_for(model, tokenizer), tmp_path / "out")


def test_a_tokenizer_that_cannot_follow_the_pack_is_refused(tmp_path):
    tokenizer = masked_tokenizer()
    model = tiny_model("phi", tokenizer)
    pack = Pack.from_terms(model, tokenizer, ["ß"])
    with pytest.raises(ExportError, match="plain tokenizer can't"):
        sidevocab.export(model, tokenizer, pack, tmp_path, ["the straße was not a day"])


def test_a_bias_is_fitted_on_chats_too(model, tokenizer, tmp_path):
    """The template's token leads the states away from the direction that all others share."""
    model.model.embed_tokens.weight.data[:, 0] += 10
    model.model.embed_tokens.weight.data[tokenizer.unk_token_id, :2] = torch.tensor([0.0, 10])
    pack, ids = pack_for(model, tokenizer), torch.tensor([[tokenizer.unk_token_id] * 5])
    sidevocab.export(model, tokenizer, pack, tmp_path / "plain")
    tokenizer.chat_template = "{% for m in messages %}{{ '<unk>' * 5 + m.content }}{% endfor %}"
    sidevocab.export(model, tokenizer, pack, tmp_path / "chat")
    sidevocab.wrap(model, tokenizer).load(pack)
    plain, chat = (
        (AutoModelForCausalLM.from_pretrained(tmp_path / name)(ids).logits - model(ids).logits)
        .narrow(-1, len(tokenizer), 2)
        .abs()
        .max()
        for name in ("plain", "chat")
    )
    assert chat < 0.1 < plain


def test_only_an_export_is_ever_replaced(tokenizer, tmp_path):
    model = tiny_model("phi", tokenizer)
    arguments = model, tokenizer, pack_for(model, tokenizer), tmp_path, domain_documents(3)
    sidevocab.export(*arguments)
    with pytest.raises(ExportError, match="--overwrite"):
        sidevocab.export(*arguments)
    sidevocab.export(*arguments, overwrite=True)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ExportError, match="other than an export"):
        sidevocab.export(*arguments, overwrite=True)
    assert (tmp_path / "notes.txt").exists() and (tmp_path / "config.json").exists()


@pytest.fixture(
    scope="module", params=[SMOL, "distilbert/distilgpt2", "google-bert/bert-base-chinese"]
)
def tokenizers(request):
    base = real_tokenizer(request.param)
    terms = [*TERMS, "follow-up", ", and the"]
    merging = Pack.from_terms(tiny_model("bert", base, auto=AutoModel), base, terms).tokenizer(base)
    return merging, plain_tokenizer(merging)


@pytest.mark.downloads
@given(
    st.lists(
        st.sampled_from([*TERMS, "pre", "follow-up", "(x),", "and the", "的心肌。", "-", "\n"]),
        max_size=12,
    )
)
def test_the_plain_tokenizer_gives_the_packs_ids(tokenizers, words):
    merging, plain = tokenizers
    ids = merging.encode(text := " ".join(words))
    assert plain.encode(text) == ids and plain.decode(ids) == merging.decode(ids)


@pytest.mark.downloads
def test_a_long_text_without_terms_is_no_trouble(tokenizers):
    merging, plain = tokenizers
    text = "我们 saw one day. " * 20_000 + "atrial fibrillation"
    assert plain.encode(text, verbose=False) == merging.encode(text, verbose=False)


@pytest.mark.downloads
def test_a_token_that_spans_two_characters_blocks_a_match_in_both():
    base = real_tokenizer("distilbert/distilgpt2")
    terms = ["决定", "及其", "至"]
    merging = Pack.from_terms(tiny_model("bert", base, auto=AutoModel), base, terms).tokenizer(base)
    blocked, free = ["他决定逾期", "动物及其栖息", "一个月至六个月"], ["他决定了", "动物及其他"]
    ids = merging(blocked + free).input_ids
    assert [max(row) >= len(base) for row in ids] == [False] * 3 + [True] * 2
    assert plain_tokenizer(merging)(blocked + free).input_ids == ids


def test_both_regex_engines_read_the_rule_for_word_boundaries_alike():
    every = (chr(code) for code in range(sys.maxunicode + 1))
    text = "".join(c for c in every if unicodedata.category(c) not in ("Cn", "Co", "Cs"))
    without_words = normalizers.Replace(Regex(WORD_CHARACTER), "").normalize_str(text)
    assert set(without_words) == {character for character in text if not starts_word(character)}


@pytest.mark.parametrize("make_pack", [Pack.from_terms, Pack.from_glossary])
@pytest.mark.parametrize("text", ["コーヒー牛乳", "ꆈꌠ牛乳", "a C++17", "a C++ or C", "a PO#123"])
def test_the_plain_tokenizer_finds_the_same_word_boundaries(make_pack, text, tokenizer):
    listed = "コーヒー", "ꆈ", "牛乳", "C++", "C", "PO#"
    terms = [Term(term, definition="one day") for term in listed]
    model = tiny_model("bert", tokenizer, auto=AutoModel)
    merging = make_pack(model, tokenizer, terms).tokenizer(tokenizer)
    assert plain_tokenizer(merging).encode(text) == merging.encode(text)


class NoFloat64OffTheCpu(TorchFunctionMode):
    """Refuses float64, as MPS does, for any tensor that wasn't moved with `cpu()`."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.Tensor.cpu:
            result = result.view_as(result)
            result.is_moved = True
        assert function is not torch.Tensor.double or hasattr(args[0], "is_moved")
        return result


def test_an_export_needs_no_float64_on_the_device_and_keeps_no_removed_row(tokenizer, tmp_path):
    model = with_offsets(tiny_model("gpt2", tokenizer))
    pack = pack_for(model, tokenizer)
    with NoFloat64OffTheCpu():
        sidevocab.export(model, tokenizer, pack, tmp_path / "out")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")

    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(pack.rollback(1))
    ids = torch.tensor(vocab.tokenizer.encode("apixaban gone"))
    gaps = (exported.get_input_embeddings()(ids) - model.get_input_embeddings()(ids)).norm(dim=1)
    assert gaps[0] < 1e-4 and gaps[1] > 0.1


def test_an_export_never_replaces_the_base_that_it_is_made_from(tokenizer, tmp_path):
    model = with_offsets(tiny_model("gpt2", tokenizer))
    sidevocab.export(model, tokenizer, pack_for(model, tokenizer), tmp_path)
    base, tokenizer = (auto.from_pretrained(tmp_path) for auto in (AutoModel, AutoTokenizer))
    pack = Pack.from_terms(base, tokenizer, ["heparin"])
    with pytest.raises(sidevocab.SideVocabError, match="would replace what is read"):
        sidevocab.export(base, tokenizer, pack, tmp_path, overwrite=True)
