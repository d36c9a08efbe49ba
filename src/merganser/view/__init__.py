"""Servers written as classes, in the style of Duck."""
