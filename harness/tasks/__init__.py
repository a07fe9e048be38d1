"""The Python entry points, except distillation and reporting."""
