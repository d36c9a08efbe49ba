"""Who is calling: the result of authentication, and verifiers of bearer tokens."""
