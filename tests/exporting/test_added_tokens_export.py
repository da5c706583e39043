"""Tags, white space and base tokens with side embeddings, in an export."""

import pytest
import torch
from models import domain_documents, masked_tokenizer, tiny_model, unigram_tokenizer
from transformers import AddedToken, AutoModelForCausalLM, AutoTokenizer

import sidevocab
from sidevocab import Pack, Term
from sidevocab.errors import ExportError

KINDS = [
    "<think>",
    "<é>",
    "\n",
    Term("ATG", anywhere=True),
    Term("[E1]", control=True),
    AddedToken("<left>", lstrip=True, normalized=False),
]
TEXT = "we saw<think>\n\n<é> CATGC[E1] day <left>the~"


def tuned(model, tokenizer, terms):
    vocab = sidevocab.wrap(model.requires_grad_(False), tokenizer)
    vocab.load(Pack.from_terms(model, tokenizer, terms), is_trainable=True)
    batch = vocab.tokenizer(f"{TEXT}</s>", return_tensors="pt")
    model(input_ids=batch.input_ids, labels=batch.input_ids).loss.backward()
    torch.optim.AdamW(vocab.parameters(), lr=1e-2).step()
    pack = vocab.packs["default"]
    vocab.unwrap()
    return pack


@pytest.mark.parametrize(
    ("family", "words"),
    [("byte_level", []), ("byte_level", ["heparin"]), ("wordpiece", ["heparin"])],
)
def test_every_kind_of_token_is_exported_as_it_is(family, words, tokenizer, tmp_path):
    tokenizer = masked_tokenizer() if family == "wordpiece" else tokenizer
    model = tiny_model("phi", tokenizer)
    pack = tuned(model, tokenizer, [*KINDS, *words, "</s>", Term("day", anywhere=True)])
    assert sidevocab.export(model, tokenizer, pack, tmp_path / "out").is_exact

    plain, merging = AutoTokenizer.from_pretrained(tmp_path / "out"), pack.tokenizer(tokenizer)
    ids = merging.encode(TEXT)
    assert plain.encode(TEXT) == ids
    for skip in (False, True):
        assert plain.decode(ids, skip) == merging.decode(ids, skip)


def test_without_a_head_bias_a_base_token_still_gets_its_trained_embeddings(tokenizer, tmp_path):
    model = tiny_model("gpt2", tokenizer)
    model.transformer.ln_f.bias.data.uniform_(0.1, 0.5)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.add_tokens(["<think>"])
    ids = tokenizer("we</s>saw", return_tensors="pt").input_ids
    before = model(ids).logits
    pack = tuned(model, tokenizer, ["</s>", "<think>"])
    sidevocab.export(model, tokenizer, pack, tmp_path / "out", domain_documents(), progress=False)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(ids).logits
    sidevocab.wrap(model, tokenizer).load(pack)
    torch.testing.assert_close(exported.softmax(-1), model(ids).logits.softmax(-1))
    assert not torch.allclose(exported[..., : before.shape[-1]], before, atol=1e-2)


def test_a_token_with_the_name_of_a_byte_is_refused(tokenizer, tmp_path):
    model = tiny_model("phi", tokenizer)
    pack = Pack.from_terms(model, tokenizer, [Term("é", anywhere=True), "heparin"])
    with pytest.raises(ExportError, match="can't add 'é'"):
        sidevocab.export(model, tokenizer, pack, tmp_path / "out")


@pytest.mark.parametrize("text", ["\n", "<b>"])
def test_sentencepiece_takes_a_line_break_or_a_tag(text, tmp_path):
    tokenizer = unigram_tokenizer()
    model = tiny_model("phi", tokenizer)
    pack = Pack.from_terms(model, tokenizer, [text])
    assert sidevocab.export(model, tokenizer, pack, tmp_path / "out", domain_documents()).is_exact
