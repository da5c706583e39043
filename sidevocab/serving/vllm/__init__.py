"""The plugin that serves packs in vLLM. Importing this package doesn't import vLLM."""
