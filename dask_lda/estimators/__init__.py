"""Thin scikit-learn estimators over the core and the engine."""
