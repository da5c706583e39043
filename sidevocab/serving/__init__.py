"""An OpenAI-compatible HTTP server for many packs over one copy of their base."""
