"""Summaries, figures, notebook displays and the HTML report of fitted models."""
