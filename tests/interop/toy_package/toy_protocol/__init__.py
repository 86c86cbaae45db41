"""A protocol from outside envusers, written with its public names only."""

from envusers import HttpClient, Protocol, Reply


class ToyClient(HttpClient):
    game = None

    def reset(self, data):
        self.game = self.post("/games", data)["id"]
        return Reply({})

    def step(self, action):
        return Reply({}, self.post(f"/games/{self.game}/moves", action)["score"])

    def close(self):
        if self.game is not None:
            game, self.game = self.game, None
            self.post(f"/games/{game}/end", {})


TOY = Protocol(
    "toy",
    "the toy protocol",
    ToyClient,
    "toy_protocol.users",
    detect=lambda detector: detector.get_json("/about").get("protocol") == "toy",
)
