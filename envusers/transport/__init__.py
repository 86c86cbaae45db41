"""Sockets, TLS, HTTP and WebSocket, and the clock that times each call. This uses gevent, and not Locust."""
