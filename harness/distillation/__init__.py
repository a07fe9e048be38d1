"""Gram distillation: fine-tune a student so that its cell-to-cell cosine similarities approach a teacher's."""
