"""Generative field models: PFGM, PFGM++ and their relatives."""
