"""The parts of ``against_first_release``. Two releases run this code, so it uses only the public API."""
