"""Tokens that the base has, listed to be trained, and tokens for which it has no row."""

import copy

import peft
import pytest
import torch
from models import domain_documents, tiny_bert, tiny_model

import sidevocab
from sidevocab import Pack, SideVocabError, Term
from sidevocab.errors import WrongBaseError
from sidevocab.model.head import LinearHead

TEXT = "we saw<|turn|>one day<|end|>"
RESERVED = ["<|turn|>", "<|end|>"]


@pytest.fixture
def tokenizer(tokenizer):
    tokenizer.add_special_tokens({"additional_special_tokens": RESERVED})
    return tokenizer


def train(vocab, text=TEXT, steps=3):
    batch = vocab.tokenizer(text, return_tensors="pt")
    optimizer = torch.optim.AdamW(vocab.parameters(), lr=2e-2)
    for _ in range(steps):
        vocab.model(**batch, labels=batch.input_ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return batch.input_ids


def trained_pack(model, tokenizer, text=TEXT, terms=RESERVED):
    vocab = sidevocab.wrap(model.requires_grad_(False), tokenizer)
    vocab.load(Pack.from_terms(model, tokenizer, terms), is_trainable=True)
    train(vocab, text)
    pack = vocab.packs["default"]
    vocab.unwrap()
    return pack


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "bert"])
def test_they_keep_their_ids_and_start_as_they_were(model_type, tokenizer):
    model = tiny_bert(tokenizer) if model_type == "bert" else tiny_model(model_type, tokenizer)
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    model.get_input_embeddings().weight.data[ids[0, -1]] = 0  # As Llama 3's reserved tokens are.
    before = model(ids).logits
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(Pack.from_terms(model, tokenizer, [*RESERVED, "<new>"]))
    assert vocab.tokenizer.encode(f"{TEXT}<new>") == [*ids[0].tolist(), len(tokenizer)]
    logits = model(ids).logits
    assert torch.equal(logits[..., : len(tokenizer)], before)
    assert (logits[..., len(tokenizer) + 1 :] == -1e4).all()


def test_one_that_joins_a_trained_pack_starts_as_it_was(model, tokenizer):
    old = trained_pack(model, tokenizer, "we saw apixaban", ["apixaban"])
    pack = old.add_terms(model, tokenizer, [*RESERVED, "heparin"])
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    before = model(ids).logits
    vocab = sidevocab.wrap(model, tokenizer)
    for is_trainable in (False, True):
        name = vocab.load(pack, is_trainable=is_trainable)
        torch.testing.assert_close(model(ids).logits[..., : len(tokenizer)], before)
        vocab.unload(name)
    assert pack.rollback(len(old.versions)).digest == old.digest


def test_training_moves_their_rows_and_columns_alone(model, tokenizer):
    base = copy.deepcopy(model)
    pack = trained_pack(model, tokenizer)
    sidevocab.wrap(model, tokenizer).load(pack)
    reserved = tokenizer.convert_tokens_to_ids(RESERVED)
    every_id = torch.arange(len(tokenizer))
    rows = [each.get_input_embeddings()(every_id) for each in (model, base)]
    assert (rows[0] != rows[1]).any(1).nonzero().flatten().tolist() == reserved
    ids = tokenizer("we saw", return_tensors="pt").input_ids
    logits = [each(ids).logits[0, :, : len(tokenizer)] for each in (model, base)]
    assert (logits[0] != logits[1]).any(0).nonzero().flatten().tolist() == reserved


def test_a_reloaded_checkpoint_ends_its_turn_with_the_old_id(model, tokenizer, tmp_path):
    base = copy.deepcopy(model)
    vocab = sidevocab.wrap(model.requires_grad_(False), tokenizer)
    vocab.load(Pack.from_terms(model, tokenizer, RESERVED), is_trainable=True)
    ids = train(vocab, steps=20)
    model.save_pretrained(tmp_path)
    assert base.generate(ids[:, :-1], max_new_tokens=1)[0, -1] != ids[0, -1]
    reloaded = sidevocab.from_pretrained(tmp_path, base)
    assert torch.equal(reloaded.model.generate(ids[:, :-1], max_new_tokens=1), ids)


@pytest.mark.parametrize("read_only", [False, True])
def test_each_row_of_a_batch_has_the_rows_of_its_own_pack(model, tokenizer, read_only):
    packs = {"a": trained_pack(model, tokenizer), "b": trained_pack(model, tokenizer, "a<|turn|>")}
    ids, size = tokenizer(TEXT, return_tensors="pt").input_ids, len(tokenizer)
    plain = model(ids).logits
    vocab = sidevocab.wrap(model, tokenizer)
    alone = []
    for name, pack in packs.items():  # The second is loaded while the first is active.
        vocab.load(pack, name, read_only=read_only)
        alone.append(model(ids).logits[..., :size])
    assert not torch.allclose(*alone)
    with vocab.request([TEXT] * 4, packs=["a", "b", None, ("b", "a")]) as inputs:
        together = model(**inputs).logits[..., :size]
    torch.testing.assert_close(together, torch.cat([*alone, plain, alone[1]]))
    vocab.use()
    assert torch.equal(model(ids).logits[..., :size], plain)
    vocab.unload("a")
    vocab.unload("b")
    vocab.load(packs["b"])
    torch.testing.assert_close(model(ids).logits[..., :size], alone[1])


def test_the_whole_head_that_a_fused_loss_reads_has_their_rows(model, tokenizer):
    pack = trained_pack(model, tokenizer, terms=[*RESERVED, "<new>"])
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(pack, is_trainable=True)
    states = torch.randn(1, 5, model.config.hidden_size)
    whole = vocab.router.whole_head(LinearHead(model.lm_head.weight, torch.zeros(len(tokenizer))))
    both = states @ whole.weight.T + whole.bias, model.lm_head(states)
    torch.testing.assert_close(*both)
    bias = next(weight for name, weight in vocab.named_parameters() if name.endswith("s.bias"))
    gradients = (torch.autograd.grad(logits.logsumexp(-1).sum(), bias)[0] for logits in both)
    torch.testing.assert_close(*gradients)


def test_evaluate_holds_the_rest_of_the_base_to_be_unchanged(tokenizer):
    tokenizer.mask_token = "<unk>"
    model = tiny_bert(tokenizer)
    pack = trained_pack(model, tokenizer, terms=[*RESERVED, "apixaban"])
    report = sidevocab.evaluate(model, tokenizer, pack, domain_documents(4), progress=False)
    assert next(check for check in report.checks if check.label == "Base unchanged").passed


def test_a_new_token_can_start_from_a_special_one(model, tokenizer):
    terms = [Term("<stop>", similar="<s>")]
    sidevocab.wrap(model, tokenizer).load(
        Pack.from_terms(model, tokenizer, terms, initializer="similar")
    )
    new, old = model.get_input_embeddings()(torch.tensor([len(tokenizer), tokenizer.bos_token_id]))
    torch.testing.assert_close(new, old, atol=float(old.abs().max()) / 200, rtol=0)  # It is int8.


def test_a_compiled_model_follows_a_switch(model, tokenizer):
    pack = trained_pack(model, tokenizer)
    vocab = sidevocab.wrap(model, tokenizer)
    name, ids = vocab.load(pack), tokenizer(TEXT, return_tensors="pt").input_ids
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for names in ([name], []):
        vocab.use(*names)
        torch.testing.assert_close(compiled(ids).logits, model(ids).logits)


def test_a_plain_token_that_is_listed_as_a_control_is_skipped_while_it_is_active(model, tokenizer):
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(Pack.from_terms(model, tokenizer, [Term("~", control=True)]))
    ids = vocab.tokenizer.encode("a~")
    assert ids == tokenizer.encode("a~")
    assert vocab.tokenizer.decode(ids, skip_special_tokens=True) == "a"
    vocab.use()
    assert vocab.tokenizer.decode(ids, skip_special_tokens=True) == "a~"


@pytest.mark.parametrize("terms", [[], ["apixaban"]])
def test_a_pad_token_needs_no_row(model, tokenizer, terms):
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    vocab = sidevocab.wrap(model, tokenizer)
    if terms:
        vocab.load(Pack.from_terms(model, tokenizer, terms))
    batch = vocab.tokenizer(
        ["we saw", "we saw apixaban one day"], padding=True, return_tensors="pt"
    )
    assert tokenizer.pad_token_id in batch.input_ids
    alone = model(**vocab.tokenizer("we saw", return_tensors="pt")).logits[0]
    torch.testing.assert_close(model(**batch).logits[0, : len(alone)], alone)


@pytest.mark.parametrize("has_lora", [False, True])
def test_labels_may_hold_the_pad_token_only_once_it_is_listed(model, tokenizer, has_lora):
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    vocab = sidevocab.wrap(model, tokenizer)
    tuned = (
        peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")) if has_lora else model
    )
    batch = vocab.tokenizer(["we", "we saw one day"], padding=True, return_tensors="pt")
    with pytest.raises(SideVocabError, match=r"labels hold '\[PAD\]'"):
        tuned(**batch, labels=batch.input_ids)
    assert tuned(**batch, labels=batch.input_ids.where(batch.attention_mask == 1, -100)).loss < 10
    vocab.load(Pack.from_terms(model, tokenizer, ["[PAD]"]))
    assert tuned(**batch, labels=batch.input_ids).loss < 20


def test_a_ready_made_pack_takes_an_added_pad_token_unless_its_ids_would_move(model, tokenizer):
    roomy = tiny_model("llama", tokenizer, vocab_size=len(tokenizer) + 8)
    pack, roomy_pack = (Pack.from_terms(base, tokenizer, ["apixaban"]) for base in (model, roomy))
    expected = roomy_pack.tokenizer(tokenizer).encode("we saw apixaban")
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    vocab = sidevocab.wrap(roomy, tokenizer)
    vocab.load(roomy_pack)
    for merging in (vocab.tokenizer, roomy_pack.tokenizer(tokenizer)):
        assert merging.encode("we saw apixaban") == expected
    with pytest.raises(WrongBaseError, match="has taken the pack's first id"):
        sidevocab.wrap(model, tokenizer).load(pack)
    tokenizer.add_tokens(["<other>"])
    with pytest.raises(WrongBaseError, match="another tokenizer"):
        roomy_pack.tokenizer(tokenizer)


def test_any_other_token_without_a_row_must_be_listed_and_then_trains(model, tokenizer):
    tokenizer.add_tokens(["<new>", "apixaban"])
    text, added = "we saw<new>apixaban", tokenizer.convert_tokens_to_ids(["<new>", "apixaban"])
    vocab = sidevocab.wrap(model.requires_grad_(False), tokenizer)
    with pytest.raises(SideVocabError, match="no embedding"):
        model(**vocab.tokenizer(text, return_tensors="pt"))
    vocab.load(Pack.from_terms(model, tokenizer, ["<new>", "apixaban"]), is_trainable=True)
    ids = vocab.tokenizer(text, return_tensors="pt").input_ids
    assert ids[0, -2:].tolist() == added
    assert model(ids).logits.softmax(-1)[..., added].sum(-1).max() < 1e-3
    train(vocab, text, steps=30)
    assert model.generate(ids[:, :-2], max_new_tokens=2)[0, -2:].tolist() == added
