"""Formulas: parsing, factorizing and deriving. The only code that imports SymPy."""
