import os

from hypothesis import settings

pytest_plugins = ["tests.support.fixtures", "tests.support.engine_fixtures"]

# The hub's client reads these when it is imported, which is before any fixture runs.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": os.path.join(os.path.dirname(__file__), "no-such-cache")}

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")
