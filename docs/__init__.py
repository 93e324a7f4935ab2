"""A package, so that `docs.builder` is never mistaken for an installed package of that name."""
