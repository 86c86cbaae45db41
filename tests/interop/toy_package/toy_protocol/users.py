from envusers import EnvUser, task
from toy_protocol import ToyClient


class Player(EnvUser):
    client_class = ToyClient

    @task
    def move(self):
        self.env.step({"column": self.rng.randrange(7)})
