class Remark(str):
    """A step that lost part of an input, or made part of it up. A batch reports each, but other steps only once."""
