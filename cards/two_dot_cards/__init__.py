"""Card templates, installed as package data."""
