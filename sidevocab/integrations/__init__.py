"""Making `Trainer` and peft save and load a wrapped model rightly, with no change to a script."""
