"""Hand-written gradient rules for JAX, and a certifier for anyone's."""

from refgrad.core import op as op
from refgrad.core import rule as rule
from refgrad.core import with_jvp as with_jvp
from refgrad.rules import *
