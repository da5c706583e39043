"""One pack under every head of its base, and packs that train through a model's own loss."""

import copy

import pytest
import torch
import transformers
from models import masked_tokenizer, tiny_model, tiny_tokenizer
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM

import sidevocab
from sidevocab import Pack, Term
from sidevocab.errors import PackError, WrongBaseError
from sidevocab.generation.prompts import Continuation

TEXT = "we saw apixaban for atrial fibrillation"
TERMS = ["apixaban", "atrial fibrillation"]
HEADS = ["", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"]
SEQ2SEQ = {
    "t5": {"d_ff": 64, "d_kv": 16, "num_decoder_layers": 2, "decoder_start_token_id": 1},
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 2, "scale_embedding": True},
}
BASES = {
    "bert": {"auto": AutoModelForMaskedLM},
    "rembert": {"auto": AutoModelForMaskedLM, "input_embedding_size": 16},
    "gpt2": {},
    "t5": {"auto": AutoModelForSeq2SeqLM, **SEQ2SEQ["t5"]},
}


def saved_base(model_type, folder):
    tokenizer = masked_tokenizer()
    model = tiny_model(model_type, tokenizer, **BASES[model_type] | {"eos_token_id": 3})
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def rows_read(model, tokenizer):
    return model.get_input_embeddings()(torch.tensor(tokenizer.encode(TEXT)))


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("model_type", BASES)
def test_a_pack_loads_under_any_head_of_its_base(model_type, head, tmp_path):
    base, tokenizer = saved_base(model_type, tmp_path)
    pack = Pack.from_terms(base, tokenizer, TERMS)
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(tmp_path)
    rows = []
    for reader in (base, model):
        vocab = sidevocab.wrap(reader, tokenizer)
        vocab.load(pack, phrases=True)
        rows.append(rows_read(reader, vocab.tokenizer))
    assert torch.equal(*rows) and len(rows[0]) == 7

    ids = vocab.tokenizer(TEXT, return_tensors="pt").input_ids
    decoder = {"decoder_input_ids": ids} if type(model).__name__ == "T5Model" else {}
    assert model(ids, **decoder)[0].isfinite().all()


def test_other_weights_are_refused_under_another_head_too(tmp_path):
    base, tokenizer = saved_base("bert", tmp_path)
    other = tiny_model("bert", tokenizer, seed=1, auto=transformers.AutoModel)
    with pytest.raises(WrongBaseError, match="other weights"):
        sidevocab.wrap(other, tokenizer).load(Pack.from_terms(base, tokenizer, TERMS))


def test_a_pack_made_without_a_head_of_another_width_is_refused_with_it(tmp_path):
    base, tokenizer = saved_base("rembert", tmp_path)
    pack = Pack.from_terms(base.base_model, tokenizer, TERMS)
    vocab = sidevocab.wrap(base, tokenizer)
    with pytest.raises(WrongBaseError, match="without its output head"):
        vocab.load(pack)
    assert not vocab.packs


def test_a_sentence_transformer_reads_terms_until_it_is_unwrapped(tmp_path):
    base, tokenizer = saved_base("bert", tmp_path)
    pack = Pack.from_terms(base, tokenizer, TERMS)
    encoder = SentenceTransformer(str(tmp_path), device="cpu")
    before, own_tokenizer = encoder.encode([TEXT, "one day"]), encoder.tokenizer
    vocab = sidevocab.wrap(encoder, encoder.tokenizer)
    vocab.load(pack)

    plain = sidevocab.wrap(base, tokenizer)
    plain.load(pack)
    expected = base.bert(**plain.tokenizer(TEXT, return_tensors="pt"))[0].mean(1)[0]
    torch.testing.assert_close(encoder.encode(TEXT, convert_to_tensor=True), expected)

    vocab.unwrap()
    assert encoder.tokenizer is own_tokenizer
    assert (encoder.encode([TEXT, "one day"]) == before).all()


def train(model, batch, steps):
    optimizer = torch.optim.Adam(model.sidevocab.parameters(), 1e-2)
    for _ in range(steps):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("model_type", SEQ2SEQ)
def test_an_encoder_decoder_trains_through_its_own_loss_and_writes_terms(model_type, tmp_path):
    tokenizer = tiny_tokenizer("byte_level")
    model = tiny_model(model_type, tokenizer, auto=AutoModelForSeq2SeqLM, **SEQ2SEQ[model_type])
    model.generation_config.forced_eos_token_id = None
    fresh, before = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    vocab = sidevocab.wrap(model.requires_grad_(False), tokenizer)
    pack = Pack.from_terms(model, tokenizer, [*TERMS, Term("[TRADE]", control=True)])
    vocab.load(pack, "drugs", is_trainable=True)
    assert vocab.packs["drugs"] is pack

    sources, targets = TERMS, ["[TRADE]", "apixaban"]
    batch = vocab.tokenizer(sources, text_target=targets, return_tensors="pt")
    train(model, batch, 60)
    assert all(torch.equal(value, model.state_dict()[key]) for key, value in before.items())

    assert Pack.from_terms(model, tokenizer, TERMS).manifest.base == pack.manifest.base

    vocab.packs["drugs"].save_pretrained(tmp_path / "pack")
    reloaded = sidevocab.wrap(fresh, tokenizer)
    reloaded.load(tmp_path / "pack")
    assert reloaded.packs["pack"].trained
    assert b"untrained" not in reloaded.packs["pack"].files()["README.md"]
    for writer in (model, fresh):
        written = writer.generate(
            batch.input_ids, attention_mask=batch.attention_mask, max_new_tokens=1, do_sample=False
        )
        assert vocab.tokenizer.batch_decode(written[:, 1:]) == targets
    pieces = []
    Continuation(reloaded, sources[1], max_new_tokens=1).stream(pieces.append)
    assert pieces == [("apixaban", True)]


def test_a_trainable_pack_computes_what_a_folded_one_does(model, tokenizer):
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(Pack.from_terms(model, tokenizer, ["one day"]), "first")
    vocab.load(Pack.from_terms(model, tokenizer, TERMS), "second", is_trainable=True)
    ids = vocab.tokenizer(TEXT, return_tensors="pt").input_ids
    train(model, {"input_ids": ids, "labels": ids}, 3)
    tuned = vocab.packs["second"]
    vocab.unload("second")
    assert not list(vocab.parameters())

    odds = []
    for is_trainable in (False, True):
        side = vocab.ids(vocab.load(tuned, "again", is_trainable=is_trainable))
        logits = model(**vocab.tokenizer(TEXT, return_tensors="pt")).logits
        odds.append(logits[..., [*range(len(tokenizer)), *side]])
        vocab.unload("again")
    torch.testing.assert_close(*odds)


def test_a_trainable_pack_stays_in_fp32_and_refuses_to_save_nan(model, tokenizer):
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(Pack.from_terms(model, tokenizer, TERMS), is_trainable=True)
    model.to(torch.bfloat16)
    ids = vocab.tokenizer(TEXT, return_tensors="pt").input_ids
    model(ids, labels=ids).loss.backward()
    assert {parameter.grad.dtype for parameter in vocab.parameters()} == {torch.float32}
    next(vocab.parameters()).data.fill_(torch.nan)
    with pytest.raises(PackError, match="NaN"):
        vocab.packs["default"]


def test_under_a_classifier_only_the_input_side_trains(tmp_path):
    base, tokenizer = saved_base("bert", tmp_path)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(Pack.from_terms(base, tokenizer, TERMS), is_trainable=True)
    model(**vocab.tokenizer(TEXT, return_tensors="pt"), labels=torch.tensor([1])).loss.backward()
    trainable = {name: p for name, p in vocab.named_parameters() if p.requires_grad}
    assert trainable and all(".inputs." in n and p.grad is not None for n, p in trainable.items())
