"""An `EncoderDecoderModel`, whose two sides share a tokenizer and have a table each."""

import copy

import pytest
import torch
from models import QUICK, domain_documents, masked_tokenizer, save_base, tiny_model
from peft import LoraConfig, get_peft_model
from transformers import AddedToken, AutoModel, EncoderDecoderModel

import sidevocab
from sidevocab import Pack
from sidevocab.errors import UnsupportedModelError

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def joined(tokenizer, **decoder_changes):
    decoder_changes |= {"is_decoder": True, "add_cross_attention": True}
    model = EncoderDecoderModel(
        encoder=tiny_model("bert", tokenizer, auto=AutoModel),
        decoder=tiny_model("bert", tokenizer, seed=1, **decoder_changes),
    )
    for settings in model.config, model.generation_config:
        settings.decoder_start_token_id = tokenizer.cls_token_id
        settings.pad_token_id = tokenizer.pad_token_id
    return model.eval()


def logits(model, tokenizer, text):
    batch = tokenizer([text], text_target=[text], return_tensors="pt")
    return model(batch.input_ids, labels=batch.labels).logits


@pytest.mark.parametrize("decoder_width", [16, 32, 48])
def test_a_tag_trains_on_both_sides_and_comes_back(decoder_width, tmp_path):
    tokenizer = masked_tokenizer()
    model = joined(tokenizer, hidden_size=decoder_width)
    save_base(model, tokenizer, tmp_path / "base")
    base = copy.deepcopy(model)
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(Pack.from_terms(model, tokenizer, ["<dose>", AddedToken("day")]), is_trainable=True)
    for text in "we saw it", "one day":  # A listed base token starts with each table's own row.
        old = logits(base, tokenizer, text)
        new = logits(model, vocab.tokenizer, text)[..., : len(tokenizer)]
        assert torch.equal(new, old) if text == "we saw it" else torch.allclose(new, old, atol=1e-4)

    ids = vocab.tokenizer(["<dose> a"], return_tensors="pt").input_ids
    assert ids.shape[1] == 4
    optimizer = torch.optim.Adam(vocab.parameter_groups(side_lr=0.02), lr=0.01)
    before = model.decoder.get_input_embeddings()(ids).detach()
    for _ in range(30):
        optimizer.zero_grad()
        model(ids, labels=ids[:, 1:]).loss.backward()
        optimizer.step()
    has_moved = (model.decoder.get_input_embeddings()(ids) != before).any(-1)
    assert has_moved.tolist() == [[False, True, False, False]]
    assert model.generate(ids, max_new_tokens=3).tolist() == ids.tolist()

    model.save_pretrained(tmp_path / "tuned")
    again = sidevocab.from_pretrained(tmp_path / "tuned", tmp_path / "base")
    expected = logits(model, vocab.tokenizer, "<dose> a day")
    assert torch.allclose(logits(again.model, again.tokenizer, "<dose> a day"), expected, atol=0.02)


def test_a_pack_is_built_for_it():
    tokenizer = masked_tokenizer()
    model = joined(tokenizer)
    pack = sidevocab.build(model, tokenizer, domain_documents(), terms=["apixaban"], **QUICK)
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(pack)
    assert logits(model, vocab.tokenizer, "apixaban").shape[1] == 3


def test_an_export_is_refused(tmp_path):
    tokenizer = masked_tokenizer()
    model = joined(tokenizer)
    pack = Pack.from_terms(model, tokenizer, ["<dose>"])
    with pytest.raises(UnsupportedModelError, match="two embeddings"):
        sidevocab.export(model, tokenizer, pack, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_two_vocabularies_and_an_adapter_on_the_decoders_table_are_refused():
    tokenizer = masked_tokenizer()
    with pytest.raises(UnsupportedModelError, match="different vocabularies"):
        sidevocab.wrap(joined(tokenizer, vocab_size=500), tokenizer)
    lora = LoraConfig(target_modules=r"decoder\..*word_embeddings")
    with pytest.raises(UnsupportedModelError, match="adapter on the embedding"):
        sidevocab.wrap(get_peft_model(joined(tokenizer), lora), tokenizer)
