"""Choosing terms from a corpus.

`text` tokenizes the corpus and counts where terms are used. `candidates` finds what could be a
term. `selection` picks among those for `build`, and `survey` lists them for people to edit.
"""
