"""The tokenizer.json from which grammar engines, such as llguidance, read each id's bytes."""

import json
from collections.abc import Sequence

from tokenizers import Tokenizer, decoders, pre_tokenizers

from sidevocab.tokenization.term_index import TermIndex

_AS_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
_MATCHED_AS_WRITTEN = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
_NEVER_CHOSEN = -1e9


def token_table(base: Tokenizer, active: Sequence[TermIndex], size: int) -> str:
    """Return the base's JSON, with a token for each id below `size`.

    An id that the active packs can't write is a special token, which no pattern matches. An engine
    encodes the text that a grammar forces with this table, so it gets base tokens for merged terms.
    """
    table = json.loads(base.to_str())
    ids: dict[str, int] = base.get_vocab(with_added_tokens=True)
    is_byte_level = isinstance(base.decoder, decoders.ByteLevel)

    def add(name: str, token_id: int, *, special: bool) -> None:
        token = {"id": token_id, "content": name, "special": special}
        table["added_tokens"].append(token | _MATCHED_AS_WRITTEN)

    for term_index in active:
        for token_id, term in term_index.writable.items():
            name = term_index.names[token_id]
            # llguidance takes any added "<tag>" for a special token.
            is_added = term.control or (term.is_added_token and name[0] + name[-1] != "<>")
            if is_added and is_byte_level and not (term.control or name.isascii()):
                # An engine would read "é" in an added token as one byte.
                name, is_added = _AS_BYTES.pre_tokenize_str(name)[0][0], False
            is_plain = not name.endswith(f"⟨{token_id}⟩")
            if is_plain and ids.setdefault(name, token_id) == token_id and is_added:
                add(name, token_id, special=term.control)
    for token_id in sorted(set(range(size)).difference(ids.values())):
        ids[name := f"<|unusable_{token_id}|>"] = token_id
        add(name, token_id, special=True)

    # An added token keeps its id on loading only if the model has it too.
    model = table["model"]
    if model["type"] == "Unigram":
        names = sorted(ids, key=ids.__getitem__)[len(model["vocab"]) :]
        model["vocab"] += [(name, _NEVER_CHOSEN) for name in names]
    else:
        model["vocab"] = ids
    if model.get("ignore_merges") and any(term_index.writable for term_index in active):
        model["ignore_merges"] = False  # Else a read-only pack's term could be forced.
    return json.dumps(table, ensure_ascii=False)
