"""Hand-written gradient rules for JAX, and a certifier for anyone's."""

from refgrad import _startup as _startup
from refgrad.certifier import Certificate as Certificate
from refgrad.certifier import Certifier as Certifier
from refgrad.certifier import Finding as Finding
from refgrad.certifier import Origin as Origin
from refgrad.certifier import Verdict as Verdict
from refgrad.certifier import assert_certified as assert_certified
from refgrad.certifier import certify as certify
from refgrad.core import op as op
from refgrad.core import rule as rule
from refgrad.core import with_jvp as with_jvp
from refgrad.rules import *
