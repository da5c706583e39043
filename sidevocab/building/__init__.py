"""Building packs. `build.py` chooses among the three things that a build can train.

They are meanings (`meaning/`), a drafter for speculative decoding (`drafter.py`), and terms merged
into single tokens (`merged/`). All learn from the frozen base in `teacher.py`.
"""
