"""Tests of a null against an alternative, and the quadrature that they share."""
