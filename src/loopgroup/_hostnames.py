"""Host names as the resolver and TLS take them."""


def to_ascii(name: str) -> str:
    """Encode by IDNA 2008.

    Left to itself, the standard library uses IDNA 2003, under which `faß.test` is
    `fass.test`: a domain that someone else may own.
    """
    if not isinstance(name, str | bytes):
        raise TypeError(f"a host name must be a str, not {type(name).__name__}")
    if name.isascii():  # Addresses, and names with underscores, which IDNA would refuse.
        return name
    import idna  # Only now, because most programs never need its tables.

    try:
        return idna.encode(name, uts46=True).decode()
    except UnicodeError as error:
        raise ValueError(f"{name!r} is not a valid host name: {error}") from None


def to_tls_name(name: str) -> str:
    """A final dot only tells the resolver that a name is complete. No certificate has one."""
    name = to_ascii(name)
    return name[:-1] if name[-1:] in (".", b".") else name
