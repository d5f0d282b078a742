"""Which exceptions are the user's to fix, and so are shown as one line with no traceback."""

USER_ERRORS = (ValueError, TypeError, OSError, ImportError, FloatingPointError)
