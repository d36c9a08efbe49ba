"""The programs under test. Each peer's runs in an environment of its own."""
