"""Checks any gradient rule against float64 autodiff and finite differences."""

from refgrad.certifier.cases import certify_case, certify_external
from refgrad.certifier.certifier import CHECKS, Certifier, assert_certified, certify
from refgrad.certifier.findings.certificate import Certificate, Finding, Verdict
from refgrad.certifier.findings.origin import Origin
from refgrad.certifier.tracing.devices import BACKENDS, MissingBackend, device_for, supports

__all__ = [
    "BACKENDS", "CHECKS", "Certificate", "Certifier", "Finding", "MissingBackend", "Origin",
    "Verdict", "assert_certified", "certify", "certify_case", "certify_external", "device_for",
    "supports",
]  # fmt: skip
