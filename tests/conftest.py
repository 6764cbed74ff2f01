pytest_plugins = ["tests.brokers.fixtures", "tests.support.control_store", "tests.support.fixtures"]
