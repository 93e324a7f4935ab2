"""Ask and tell: a run whose scores come from outside, in any order and at any time."""
