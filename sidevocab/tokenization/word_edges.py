"""How each base token joins the tokens beside it."""

from functools import lru_cache

import numpy as np

from sidevocab.terms import starts_word
from sidevocab.tokenization.base_encoder import BaseEncoder
from sidevocab.tokenization.stream import Bools, Ints


@lru_cache(maxsize=1)  # A build asks for this many times, and it decodes the whole vocabulary.
def word_edges(base_encoder: BaseEncoder) -> tuple[Ints, Bools, Bools]:
    """Describe every base token, in three arrays that are indexed by its id.

    Returns:
        The id of the same text with no leading space, or else its own; whether it continues a word
        that it follows; and whether it ends in a letter or digit, so that a word could go on.
    """
    bare = base_encoder.bare
    anchor = bare.encode("a", add_special_tokens=False).ids  # A decoder may strip a first space.
    skipped = len(bare.decode(anchor))
    rows = [[*anchor, token_id] for token_id in range(bare.get_vocab_size())]
    texts = [text[skipped:] for text in bare.decode_batch(rows)]
    ids = {text: token_id for token_id, text in enumerate(texts) if text}
    unspaced = [
        ids.get(text[1:], token_id) if text.startswith(" ") else token_id
        for token_id, text in enumerate(texts)
    ]
    continues, ends = (
        [starts_word(text[end]) for text in texts] for end in (np.s_[:1], np.s_[-1:])
    )
    return np.array(unspaced), np.array(continues), np.array(ends)
