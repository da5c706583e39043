"""Finding terms in text, and the transformers tokenizer that gives them side ids.

The base tokenizer runs first, so that text outside a match keeps exactly its base tokens:

1. `tokenizer.PackTokenizer` passes a call to `backend.MergingBackend`, which replaces the Rust
   tokenizer. It has a `term_index.TermIndex` for each pack.
2. `base_encoder.BaseEncoder` encodes the texts into one flat `tokens.TokenStream`. Terms that are
   found in the raw text, by `added_tokens.AddedTokens` or `matching.Glossary`, get their ids here.
3. `batch.MergedBatch` replaces the runs of base tokens that `matching.merge` finds with side ids.
4. `batch.PostProcessor` truncates, adds special tokens and returns `Encoding`s.
"""
