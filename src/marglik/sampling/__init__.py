"""The stages that locate posterior mass and adapt a proposal to it."""
