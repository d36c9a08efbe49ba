"""The compiled code: the path of a call that goes well, the codec, and the ring of events."""
