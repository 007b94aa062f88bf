"""The release. Checkpoints record it, since the compiler's rounding may change with it."""

VERSION = "0.3.0"
