"""Callbacks for trainers, each in a module that imports its library.

See docs/reference/trainers.md.
"""
