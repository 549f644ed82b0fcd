"""Embed to Control. The package is not named `etc`, which is its public function."""
