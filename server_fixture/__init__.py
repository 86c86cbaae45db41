"""The bundled environment server. It shares no code with the clients, so one mistake cannot pass on both sides."""
