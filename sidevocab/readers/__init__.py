"""Reading term lists and corpora, from files or Python values."""
