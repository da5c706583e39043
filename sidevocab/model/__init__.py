"""The modules that give a frozen model new tokens. They know tensors and ids, and not packs.

Side ids are the ids from the end of the base's vocabulary on. A side id's slot is its index in the
side tables, which is the id less the first side id.

- The weights: `adapter` computes embeddings from a term's subwords, `weights` holds all that is
  trained, and `head` has the tensors that inference uses and the formula for side logits.
- Routing: `router` sends side ids to those tensors, `request` says which are active for a caller,
  and `hooks` and `patches` attach the router to a model.
- The copy mechanism: `pointer` corrects logits during generation, from `pointer_features`.
- The base: `view` finds its embedding and head, with `architectures` and `peft_layers`.
"""
