"""The `http` listener: messaging over plain HTTP, and the way in for WebSockets."""
