"""A tiny base with a pack of each kind, and what transformers makes of them."""

import copy
from dataclasses import replace

import torch
from drafts import peaked_model
from models import JARGON, QUICK, domain_documents, save_base
from transformers import GenerationConfig

import sidevocab
from sidevocab import Pack, Term
from sidevocab.generation.healing import step_log_probs

SMALL_ENGINE = {
    "dtype": "float32",
    "max_model_len": 256,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 96,  # Prompts are then read in chunks.
    "block_size": 32,
    "kv_cache_memory_bytes": 2**23,
    "compilation_config": {"mode": 0, "custom_ops": ["none"]},
}
TEMPLATE = (
    "{% if tools %}<s>{{ tools | map(attribute='function.description') | join }}</s>{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
GLOSSARY = [Term("Kestrel", definition="the day we saw that it is not one of a day they had")]
TAGS = [Term("<note>", control=True), "<|turn|>"]
PROMPTS = {
    None: "we saw apixaban in one day",
    "merged": domain_documents(1, seed=3)[0][:150],
    "read_only": domain_documents(1, seed=4)[0][:110],
    "meanings": "it is not Kestrel",
    "listed": "<note>we saw Sjögren<|turn|> and apixaban",
}


class Case:
    """Saves a base under `folder`, and loads its packs in transformers. Their order gives ids."""

    def __init__(self, folder, model_type, tokenizer, **changes):
        tokenizer.add_special_tokens({"additional_special_tokens": ["<|turn|>"]})
        tokenizer.chat_template = TEMPLATE
        changes |= {"head_dim": 32, "attn_implementation": "eager"}  # The least that vLLM takes.
        changes["eos_token_id"] = tokenizer.eos_token_id
        model = peaked_model(model_type, tokenizer, **changes)
        model.model.norm.weight.data[::2] -= 2  # Or a tied head would repeat the last token.
        # Stray bytes decode otherwise in a stream than in a whole text.
        stray = [i for i in range(len(tokenizer)) if "\ufffd" in tokenizer.decode([i])]
        model.lm_head.weight.data[stray] /= 10
        self.base, self.tokenizer = folder / "model", tokenizer
        save_base(model, tokenizer, self.base)
        options = QUICK | {"max_cost": 50, "fidelity": False, "progress": False}
        built = sidevocab.build(model, tokenizer, domain_documents(), **options)
        listed = Pack.from_terms(model, tokenizer, [*JARGON, *TAGS])
        self.packs = {
            "merged": _mixing(model, tokenizer, built, PROMPTS["merged"]),
            "read_only": built,
            "meanings": Pack.from_glossary(model, tokenizer, GLOSSARY),
            "listed": _mixing(model, tokenizer, _shaken(listed), PROMPTS["listed"]),
        }
        other = peaked_model(model_type, tokenizer, seed=7, **changes)
        self.for_another_base = Pack.from_terms(other, tokenizer, JARGON)
        self.vocab = sidevocab.wrap(model, tokenizer)
        for name, pack in self.packs.items():
            self.vocab.load(pack, name, **self.options(name))

    @staticmethod
    def options(name):
        return {"read_only": True} if name == "read_only" else {}

    def encode(self, name, text):
        return self.vocab.tokenizer_for(*filter(None, [name])).encode(text)

    def greedy(self, name, ids, count):
        with self.vocab.using(*filter(None, [name])):
            inputs = torch.tensor([ids])
            output = self.vocab.model.generate(
                inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=count
            )
        return output[0, len(ids) :].tolist()

    def log_probs(self, name, ids):
        """Return the distribution after each of `ids`, as `generate` draws from it."""
        with self.vocab.using(*filter(None, [name])):
            return step_log_probs(self.vocab.registry, ids, 1, GenerationConfig())

    def text_after(self, prompt_ids, ids):
        decode = self.vocab.tokenizer.decode
        before = decode(prompt_ids, skip_special_tokens=True)
        text = decode(prompt_ids + ids, skip_special_tokens=True)[len(before) :]
        return text.rstrip("\ufffd")  # vLLM never gives out an unfinished character.


def _mixing(model, tokenizer, pack, prompt):
    """Return the pack with the least bias at which greedy search writes one of its words."""
    vocab = sidevocab.wrap(copy.deepcopy(model), tokenizer)
    first, *others = pack.parts
    is_word = torch.tensor(
        [term.text not in ("<note>", "<|turn|>") for term in first.terms for _ in term.forms]
    )
    for lift in range(-4, 80, 2):
        lifted = replace(
            first, stored={**first.stored, "bias": first.stored["bias"] + lift * is_word}
        )
        name = vocab.load(replace(pack, parts=(lifted, *others)))
        inputs = vocab.tokenizer(prompt, return_tensors="pt")
        output = vocab.model.generate(**inputs, max_new_tokens=8)
        ids = output[0, inputs.input_ids.shape[1] :].tolist()
        if vocab.tokenizer.decode([i for i in ids if i in vocab.ids(name)], True):
            return vocab.packs[name]
        vocab.unload(name)
    raise AssertionError("The pack writes no term.")


def _shaken(pack):
    """Return it as if it were trained, so that a base token in it no longer has the base's rows."""
    generator = torch.Generator().manual_seed(0)
    weights = [part.weights(pack.manifest.base) for part in pack.parts]
    for weight in (weight for part in weights for weight in part.parameters()):
        weight.data += 0.03 * torch.randn(weight.shape, generator=generator)
    return pack.with_weights(weights)
