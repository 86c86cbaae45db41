"""Recognises a loopback host by its name, without a lookup."""

from ipaddress import ip_address


def is_loopback(hostname: str) -> bool:
    """Whether `hostname` is loopback by its spelling alone, whatever a name server may say."""
    try:
        return ip_address(hostname).is_loopback
    except ValueError:
        return hostname.lower() == "localhost"
