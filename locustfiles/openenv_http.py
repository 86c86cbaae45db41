"""Episodes on OpenEnv's stateless HTTP routes, with the same tasks as `episodes`."""

from envusers.locustfiles import episodes

from envusers import OpenEnvHttpUser


class HttpAgent(OpenEnvHttpUser):
    tasks = episodes.Agent.tasks
