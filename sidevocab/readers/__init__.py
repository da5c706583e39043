"""What users bring: term lists and corpora, in files or as Python values."""
