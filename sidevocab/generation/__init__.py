"""From a prompt to text: token healing, speculative decoding and continuous batching.

`prompts` is the way in. `speculative` has the decoding loop, which `batching` shares. It gets trees
of tokens from `drafts`, sizes them with `planner`, and checks them with `verifier` and `runner`.
"""
