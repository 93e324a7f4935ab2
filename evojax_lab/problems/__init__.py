"""What is scored. Problems know params, never strategies."""

import lazy_loader

__getattr__, *_ = lazy_loader.attach(__name__, ["functions"])  # for `el.functions`
