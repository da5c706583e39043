"""The frozen base model as a teacher, and the text that it writes."""
