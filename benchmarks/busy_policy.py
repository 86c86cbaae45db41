"""Benchmark steps with 100 us of computing in each turn, so that the generator saturates before the server."""

from time import perf_counter

from envusers import OpenEnvUser, task


class BusyWaiter(OpenEnvUser):
    @task
    def compute_and_wait(self):
        until = perf_counter() + 100e-6
        while perf_counter() < until:
            pass
        self.env.step({"wait_seconds": float(self.environment.parsed_options.wait)})
