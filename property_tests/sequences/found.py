"""Sequences that once showed a fault, by what they showed."""

from property_tests.sequences.sequence import Sequence, Step

FOUND = {
    "a row is written to": Sequence((Step("row"), Step("zero_"))),
}
