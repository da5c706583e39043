"""Writing a pack and its base as one ordinary checkpoint, which loads without sidevocab.

`export` writes the resized `model` and the plain `tokenizer`, whose normaliser finds terms with
`patterns`. The folder is put in place only if it passes the `comparison`. `gguf` is for llama.cpp.
"""
