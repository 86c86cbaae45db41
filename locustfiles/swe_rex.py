"""Shell commands on a SWE-ReX server. They come from a short list of harmless ones, unless --action gives others."""

from envusers import SweRexUser, task


class SweRexAgent(SweRexUser):
    @task
    def run_a_command(self) -> None:
        self.env.act()
