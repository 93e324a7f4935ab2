"""What is scored. Problems know params, never strategies."""

from evojax_lab.problems import functions as functions  # for `el.functions`
