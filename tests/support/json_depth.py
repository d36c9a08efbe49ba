def depth_of(value):
    """How deeply the lists and dicts of a decoded JSON value nest."""
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(depth_of, value), default=0) if isinstance(value, list) else 0
