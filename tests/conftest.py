pytest_plugins = ["tests.brokers.fixtures", "tests.support.fixtures"]
