"""Small pure helpers that research scripts tend to paste."""

from lightning_utils.functional.digests import digest, tensor_digest
from lightning_utils.functional.formatting import sigfig
from lightning_utils.functional.histogram import entropy, int_histogram
from lightning_utils.functional.indexing import gather_md
from lightning_utils.functional.mulaw import mu_law_decode, mu_law_encode

__all__ = [
    "digest",
    "entropy",
    "gather_md",
    "int_histogram",
    "mu_law_decode",
    "mu_law_encode",
    "sigfig",
    "tensor_digest",
]
