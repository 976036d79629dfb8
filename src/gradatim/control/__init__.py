"""The primitives with bodies, their first-order rules, and the passes that prepare them to run."""
