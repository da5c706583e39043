import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import FORMAT_1, tiny_model, tiny_tokenizer, unigram_tokenizer, with_bias
from transformers import GenerationConfig

import sidevocab
from sidevocab import Pack, SideVocabError, Term
from sidevocab.generation.prompts import Continuation
from sidevocab.tokenization.decoding import TextPiece, TextPieces

TRAINING = Pack.from_pretrained(FORMAT_1 / "smollm_pack").manifest.training


def wrapped(
    terms,
    lift=0,
    family="byte_level",
    *,
    trained=True,
):
    tokenizer = tiny_tokenizer(family)
    model = tiny_model("llama", tokenizer)
    pack = Pack.from_terms(model, tokenizer, terms)
    vocab = sidevocab.wrap(model, tokenizer)
    version = pack.versions[0].model_copy(update={"training": TRAINING if trained else None})
    manifest = pack.manifest.model_copy(update={"versions": (version,)})
    vocab.load(with_bias(Pack(manifest, pack.parts), lift), merge_terms=True)
    return vocab


def pieces(vocab, prompt, temperature=0, **options):
    received = []
    Continuation(vocab, prompt, **options).stream(received.append, temperature)
    return received


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_prompt_that_ends_inside_a_phrase_goes_on_with_the_phrase(temperature):
    vocab = wrapped(["one day with the", "one day"], lift=torch.tensor([14, 14, 0, 0]))
    for prompt, rest in [("we saw one", " day with the"), ("we saw one day with", " the")]:
        vocab.router.bias[0] = 3
        assert pieces(vocab, prompt, temperature, max_new_tokens=1) == [TextPiece(rest, True)]


def healing_vocab():
    vocab = wrapped(["one day with the"], lift=14)
    vocab.router.bias[0] = 3
    return vocab


def test_a_batch_heals_each_prompt_as_the_command_does():
    vocab = healing_vocab()
    prompts = ["we saw one", "it is not", "so it is that we saw one day with", "we saw one " * 20]
    streamed = ["".join(p.text for p in pieces(vocab, text, max_new_tokens=6)) for text in prompts]
    assert vocab.generate(prompts, max_new_tokens=6) == streamed
    assert streamed[0].startswith(" day with the") and streamed[2].startswith(" the")
    assert vocab.generate(prompts[0], max_new_tokens=6, stop_strings="day") == " day with the"


def test_each_sample_of_a_prompt_is_healed_with_the_terms_probability():
    vocab = wrapped(["one day"], trained=False)
    (term,), (one,), (the,) = map(vocab.tokenizer.encode, (" one day", " one", " the"))
    options = {"do_sample": True, "num_return_sequences": 400, "max_new_tokens": 1}
    torch.manual_seed(0)
    with with_odds(vocab, {term: 0.2, one: 0.6, the: 0.2}):
        texts = vocab.generate("we saw one", **options)
    assert texts.count(" day") / 400 == pytest.approx(0.2 / (0.2 + 0.6), abs=0.06)


@pytest.mark.parametrize(
    "options", [{"num_beams": 2}, {"logits_processor": []}, {"no_repeat_ngram_size": 9}]
)
def test_a_call_that_constrains_its_tokens_is_not_healed(options):
    vocab = healing_vocab()
    inputs = vocab.tokenizer("we saw one", return_tensors="pt")
    whole = vocab.tokenizer.decode(vocab.model.generate(**inputs, max_new_tokens=3, **options)[0])
    assert "we saw one" + vocab.generate("we saw one", max_new_tokens=3, **options) == whole


def test_healing_one_prompt_leaves_the_length_limit_of_the_others():
    vocab, prompts = healing_vocab(), ["so it is that we saw one day with", "it is not"]
    with vocab.request(prompts) as inputs:
        width = inputs.input_ids.shape[1]
        expected = vocab.model.generate(**inputs, max_length=width + 3)[1, width:]
    healed, other = vocab.generate(prompts, max_length=width + 3)
    assert healed.startswith(" the") and other == vocab.tokenizer.decode(expected)


@pytest.mark.parametrize("do_sample", [False, True])
def test_a_bad_word_in_the_prompt_forces_no_term(do_sample):
    vocab = wrapped(["one day with the"], lift=-30)
    options = {"bad_words_ids": [vocab.tokenizer.encode(" one day")], "do_sample": do_sample}
    assert vocab.generate("we saw one day", max_new_tokens=1, **options) != " with the"


def test_a_stop_string_in_the_prompt_does_not_end_a_healed_reply():
    vocab = healing_vocab()
    with with_odds(vocab, {vocab.tokenizer.encode(" one day with the")[0]: 0.9, 5: 0.1}):
        assert "one" in vocab.generate("we saw one", max_new_tokens=3, stop_strings="one")


def test_a_reply_is_decoded_as_the_tokenizer_decodes():
    tokenizer = unigram_tokenizer()
    tokenizer.clean_up_tokenization_spaces = True
    model = tiny_model("llama", tokenizer)
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(Pack.from_terms(model, tokenizer, ["<lang>"]))
    vocab.tokenizer.add_special_tokens({"extra_special_tokens": ["<lang>"]})
    reply = vocab.tokenizer.encode("the day , <lang> the")
    prompt = vocab.tokenizer.encode("saw")
    options = {
        "prefix_allowed_tokens_fn": lambda _, ids: [reply[len(ids) - len(prompt)]],
        "max_new_tokens": len(reply),
        "eos_token_id": tokenizer.eos_token_id,
    }
    assert vocab.generate("saw", **options).split() == ["the", "day,", "the"]


def test_a_control_token_is_not_healed():
    vocab = wrapped([Term("<note>", control=True)], trained=False)
    (tag,), (the,) = map(vocab.tokenizer.encode, ("<note>", " the"))
    with with_odds(vocab, {tag: 0.4, the: 0.6}):
        assert pieces(vocab, "we saw<", max_new_tokens=1) == [TextPiece(" the", False)]


def test_the_end_token_of_a_generation_config_is_left_out():
    vocab = wrapped(["one day"], trained=False)
    (the,) = vocab.tokenizer.encode(" the")
    config = GenerationConfig(eos_token_id=the, max_new_tokens=3)
    with with_odds(vocab, {the: 1.0}):
        assert vocab.generate("we saw", generation_config=config) == ""


def test_an_unlikely_phrase_leaves_greedy_text_as_it_is():
    vocab = wrapped(["one day with the"], lift=-30)
    ids = vocab.tokenizer("we saw one day", return_tensors="pt")
    expected = vocab.model.generate(**ids, max_new_tokens=12, do_sample=False)[0]
    text = "".join(piece.text for piece in pieces(vocab, "we saw one day", max_new_tokens=12))
    assert "we saw one day" + text == vocab.tokenizer.decode(expected, skip_special_tokens=True)


def with_odds(vocab, odds):
    """A block in which the model's own probabilities are `odds`, by id."""

    def replace_logits(module, args, logits):
        known = torch.full_like(logits, -1e4)
        known[..., list(odds)] = torch.tensor(list(odds.values())).log()
        return known

    return vocab.model.lm_head.register_forward_hook(replace_logits)


def steered(vocab, ids, odds, **options):
    """The probabilities that `generate` makes of `odds`."""
    options |= {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    with with_odds(vocab, odds):
        output = vocab.model.generate(torch.tensor([ids]), **options)
    return output.scores[0][0].exp()[list(odds)].tolist()


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True}])
def test_a_term_takes_its_probability_from_its_first_piece(options):
    vocab = wrapped(["one day"])
    (term,), (one, _) = vocab.tokenizer.encode(" one day"), vocab.tokenizer.encode(" one the")
    odds = {term: 0.2, one: 0.4, 5: 0.4}
    # The base gives each of its two tokens a half, and the term shares the first one's.
    assert steered(vocab, [7, 8], odds, **options) == pytest.approx([0.25, 0.25, 0.5])
    assert steered(vocab, [7, 8], {term: 0.0, one: 0.0, 5: 1.0}, **options) == [0, 0, 1]


def test_a_prompt_that_could_open_a_term_is_steered_like_any_other():
    vocab = wrapped(["one day", "the a of"])
    (term,), (one,), (the,) = map(vocab.tokenizer.encode, (" one day", " one", " the"))
    with with_odds(vocab, {term: 0.36, one: 0.43, the: 0.2}):
        assert pieces(vocab, "we saw the", max_new_tokens=1) == [TextPiece(" one day", True)]


@pytest.mark.parametrize(
    ("prompt", "banned", "allowed"),
    [
        ("we saw", " day", [" one", " the"]),
        ("we saw", " one day", [" one", " day", " the"]),
        ("we saw one", " one day", [" one", " the"]),
        ("we saw", " saw one", [" day", " the"]),
        ("we had", " saw one", [" one day", " one", " day", " the"]),
        ("we saw one day", " day the", [" one day", " one", " day"]),
    ],
)
def test_bans_hold_for_the_text_however_it_is_merged(prompt, banned, allowed):
    vocab = wrapped(["one day"], trained=False)
    encode, texts = vocab.tokenizer.encode, [" one day", " one", " day", " the"]
    odds = {encode(text)[0]: 0.25 for text in texts}
    for run in (encode(banned), vocab.tokenizer.base_tokenizer.encode(banned)):
        left = steered(vocab, encode(prompt), odds, bad_words_ids=[run])
        assert [text for text, share in zip(texts, left, strict=True) if share] == allowed
    assert steered(vocab, [7], odds, suppress_tokens=encode(" one")) == [0, 0, 0.25, 0.25]


def test_a_term_is_copied_whole_where_the_model_would_copy_its_last_piece():
    vocab = wrapped(["one day"])
    (term,), (day,) = vocab.tokenizer.encode(" one day"), vocab.tokenizer.encode(" day")
    odds = {term: 1e-9, day: 0.9, 5: 0.1}
    assert steered(vocab, [7, 8, term, 9, 7, 8], odds)[0] > 0.8
    assert steered(vocab, [7, 8, term, 9, 6, 5], odds)[0] < 0.02
    vocab.use()
    for quiet in (vocab, wrapped(["one day"], trained=False)):
        assert steered(quiet, [7, 8, term, 9, 7, 8], odds)[0] < 1e-8


def test_chat_needs_a_template_and_uses_it():
    vocab = wrapped(["apixaban"])
    with pytest.raises(SideVocabError, match="no chat template"):
        pieces(vocab, "we saw", chat=True)
    vocab.tokenizer.chat_template = "<s>{{ messages[0].content }} and"
    assert pieces(vocab, "we saw", chat=True) == pieces(vocab, "<s>we saw and")
    assert pieces(vocab, "we saw", chat=True) != pieces(vocab, "we saw")


def test_a_prompt_beyond_the_context_is_refused():
    with pytest.raises(SideVocabError, match="context of 256"):
        Continuation(wrapped(["apixaban"]), "we saw " * 100)


@pytest.fixture(scope="module", params=["byte_level", "byte_fallback"])
def pack_tokenizer(request):
    return wrapped(["apixaban", "心肌"], family=request.param).tokenizer


@given(st.lists(st.sampled_from(["apixaban", " ", "心肌", "梗死", "🩺", "the", "\n"]), max_size=80))
def test_streamed_pieces_add_up_to_the_text_in_whole_characters(pack_tokenizer, words):
    ids = pack_tokenizer.encode("".join(words), add_special_tokens=False)
    stream = TextPieces(pack_tokenizer, after=[])
    received = [*map(stream.append, ids), stream.finish()]
    assert "".join(piece.text for piece in received if piece) == pack_tokenizer.decode(ids)
