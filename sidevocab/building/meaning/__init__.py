"""Teaching a model what terms mean, by distillation from the base with the meaning in its text."""
