"""Finding terms among base tokens, and the transformers tokenizer that merges them.

A call goes down these steps, so that text outside a match keeps exactly its base tokens:

1. `tokenizer.PackTokenizer` takes the call, and passes it to `backend.MergingBackend`, which stands
   where the Rust tokenizer was.
2. `base_encoder.BaseEncoder` encodes the texts into one flat `stream.TokenStream`. Terms that
   match anywhere are cut out of the raw text first, by `added_tokens.AddedTokens`, and other
   control terms are put among the base tokens, by `controls.ControlInserter`.
3. `batch.MergedBatch` replaces the matches that `trie.merge` finds with side ids.
4. `encoding.PostProcessor` truncates, adds special tokens and returns `Encoding`s.
"""
