"""One client per wire protocol, over small transports. Uses gevent, and not Locust."""
