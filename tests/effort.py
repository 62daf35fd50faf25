"""How long a random search goes on. Each count is the one for `make test`, and the `thorough` profile multiplies it."""

import math

from hypothesis import settings

QUICK_EXAMPLES = 100


def scaled(count):
    return math.ceil(count * settings().max_examples / QUICK_EXAMPLES)


def examples(count):
    """Decorates a property test that needs more examples than the default, or can afford only fewer."""
    return settings(max_examples=scaled(count))


def seeds(count):
    return range(scaled(count))
