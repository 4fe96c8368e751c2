"""What the providers refuse."""

from harness.shared import shared_violations


def violations(format, request):
    """Why the provider would refuse ``request``."""
    return shared_violations(format, request)
