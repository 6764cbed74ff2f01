pytest_plugins = [
    "tests.brokers.fixtures",
    "tests.support.control_store",
    "tests.support.fixtures",
    "tests.support.http",
    "tests.support.browser",
]
