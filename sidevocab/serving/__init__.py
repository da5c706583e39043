"""An OpenAI-compatible HTTP server for many packs over one copy of their base.

A request goes through `transport`, `app` and `schema`. `completions` or `embeddings` turns it into
jobs, which `engine` runs. `vllm` is a plugin that serves packs in vLLM, with the same `rules`.
"""
