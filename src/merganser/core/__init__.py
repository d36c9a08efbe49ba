"""The compiled code: request headers, router, codec and ring. None of it does I/O."""
