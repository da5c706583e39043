"""Packs for sentence encoders, models with a task's head or none, and encoder-decoders."""

import shutil

import pytest
import torch
from models import COMMON, masked_tokenizer, save_base, sentences, tiny_model, unigram_tokenizer
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize
from transformers import (
    AutoModel,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

import sidevocab
from sidevocab import Pack
from sidevocab.model.loading import load_model

TERMS = ["apixaban", "renal stenosis"]
DOCUMENTS = sentences([*COMMON, *TERMS], 60)
UNSEEN = [text[:80] for text in sentences([*COMMON[:6], *TERMS], 20, seed=1)]
QUICK = {"terms": TERMS, "tokens": 8000, "keep_terms": True, "precision": "float32"}


def bert(tokenizer, auto):
    """Without positions: in a random model they shift more than an embedding can correct."""
    model = tiny_model("bert", tokenizer, auto=auto)
    model.base_model.embeddings.position_embeddings.weight.data.zero_()
    return model


def build(model, tokenizer, documents=DOCUMENTS):
    return sidevocab.build(model, tokenizer, documents, progress=False, **QUICK)


def evaluate(model, tokenizer, pack):
    return sidevocab.evaluate(model, tokenizer, pack, UNSEEN, passages=8, progress=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("sentences"), masked_tokenizer()
    save_base(bert(tokenizer, AutoModel), tokenizer, folder / "bert")
    encoder = SentenceTransformer(str(folder / "bert"), device="cpu", local_files_only=True)
    encoder[1].pooling_mode = "max"
    encoder.append(Normalize()).save(str(folder / "encoder"))
    build(encoder, encoder.tokenizer).save_pretrained(folder / "pack")
    return folder


@pytest.fixture
def encoder(folder):
    return SentenceTransformer(str(folder / "encoder"), device="cpu", local_files_only=True)


def test_a_sentence_encoders_pack_brings_its_embeddings_near_the_bases(folder, encoder):
    expected, pack = encoder.encode(UNSEEN), Pack.from_pretrained(folder / "pack")
    report = evaluate(encoder, encoder.tokenizer, pack)
    vocab = sidevocab.wrap(encoder, encoder.tokenizer)
    cosines = []
    for name, loaded in enumerate([pack, Pack.from_terms(encoder, encoder.tokenizer, TERMS)]):
        vocab.load(loaded, str(name))
        cosines.append((encoder.encode(UNSEEN) * expected).sum(1).mean())
    assert 1 - cosines[0] < 0.9 * (1 - cosines[1])
    assert report.figures["domain"].pack == pytest.approx(cosines[0], abs=0.01)
    assert {"bare_terms", "retrieval", "retrieval_old_index"} <= report.figures.keys()


def test_a_pack_loads_with_all_the_modules_of_its_encoder(folder, encoder):
    vocab = sidevocab.from_pretrained(folder / "pack", folder / "encoder")
    sidevocab.wrap(encoder, encoder.tokenizer).load(folder / "pack")
    assert vocab.encoder.encode(UNSEEN) == pytest.approx(encoder.encode(UNSEEN), abs=1e-6)


def test_an_export_encodes_as_the_wrapped_encoder_does(folder, encoder, tmp_path, monkeypatch):
    pack, out = Pack.from_pretrained(folder / "pack"), tmp_path / "plain"
    vocab = sidevocab.wrap(encoder, encoder.tokenizer)
    vocab.load(pack)
    comparison = sidevocab.export(encoder, encoder.tokenizer, pack, out, UNSEEN)
    plain = SentenceTransformer(str(out), device="cpu", local_files_only=True)
    assert plain.encode(UNSEEN) == pytest.approx(encoder.encode(UNSEEN), abs=1e-5)
    assert comparison.embedding_gap < 1e-4

    monkeypatch.setattr("sidevocab.exporting.export.SENTENCE_FILES", ())
    with pytest.raises(sidevocab.SideVocabError, match="embeddings within"):
        sidevocab.export(encoder, encoder.tokenizer, pack, tmp_path / "other", UNSEEN)


def classifier():
    tokenizer = masked_tokenizer()
    return bert(tokenizer, AutoModelForSequenceClassification), tokenizer


def translator():
    tokenizer = unigram_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    sizes = {"d_kv": 16, "d_ff": 64, "num_decoder_layers": 2}
    sizes |= {"decoder_start_token_id": 1, "eos_token_id": 1}
    return tiny_model("t5", tokenizer, auto=AutoModelForSeq2SeqLM, **sizes), tokenizer


@pytest.mark.parametrize("make", [classifier, translator])
@pytest.mark.parametrize("documents", [DOCUMENTS, None])
def test_training_beats_the_same_terms_untrained(make, documents):
    model, tokenizer = make()
    packs = build(model, tokenizer, documents), Pack.from_terms(model, tokenizer, TERMS)
    trained, untrained = (evaluate(model, tokenizer, p).figures["domain"].change for p in packs)
    assert 0 < trained < untrained


def test_a_decoder_is_not_offered_the_terms():
    model, tokenizer = translator()
    pack = build(model, tokenizer)
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(pack)
    ids = torch.tensor([vocab.tokenizer.encode(UNSEEN[0])])
    odds = model(input_ids=ids, decoder_input_ids=ids).logits.softmax(-1)
    assert odds[..., vocab.router.side_start :].sum(-1).max() < 1e-3


def test_a_sentence_encoder_is_known_by_its_modules_and_not_its_config(folder, tmp_path):
    copy = shutil.copytree(folder / "encoder", tmp_path / "encoder")
    config = copy / "config.json"
    config.write_text(config.read_text().replace('"BertModel"', '"BertForMaskedLM"'))
    assert sidevocab.from_pretrained(folder / "pack", copy).encoder is not None


@pytest.mark.parametrize(
    "auto", [AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification]
)
def test_a_base_is_loaded_and_exported_with_its_own_head(auto, tmp_path):
    tokenizer = masked_tokenizer()
    model = bert(tokenizer, auto)
    save_base(model, tokenizer, tmp_path / "base")
    loaded, pack = load_model(str(tmp_path / "base")), Pack.from_terms(model, tokenizer, TERMS)
    sidevocab.export(loaded, tokenizer, pack, tmp_path / "plain", UNSEEN)
    exported = auto.from_pretrained(tmp_path / "plain").state_dict()
    for key, weight in model.state_dict().items():
        assert torch.equal(exported[key][: len(weight)], weight), key


def test_a_taggers_phrases_are_evaluated_and_judged_by_the_cosine():
    tokenizer = masked_tokenizer()
    model = bert(tokenizer, AutoModelForTokenClassification)
    (term,) = evaluate(model, tokenizer, Pack.from_terms(model, tokenizer, TERMS[1:])).terms
    assert term.scored_uses >= 2
    assert term.model_copy(update={"cost": 0.2, "is_near_related": True}).is_poor
