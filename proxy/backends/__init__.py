"""The brokers that tenants live on. The contract is `proxy.core.backend`."""
