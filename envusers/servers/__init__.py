"""What a server's processes use, sampled on this machine or read from an agent on another."""
