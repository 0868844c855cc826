"""The public functions: accept what users have, and compose the layers below."""
