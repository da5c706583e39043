"""Choosing terms by the tokens that they save against what they cost.

`text` cuts a corpus into windows of base tokens, and `candidates` finds the runs that recur in it.
From there, three callers go their own ways:

- For a causal model, `selection` picks the runs that are worth their price in `cost_model`.
- For a masked model, `units` picks whole words and phrases, and what the base can't spell.
- For people, `survey` lists terms by their savings or their `specificity`, with no model.

`usage` counts where a given list of terms is used.
"""
