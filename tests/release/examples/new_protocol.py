from envusers import EnvFailure, EnvUser, HttpClient, Reply, task


class GameClient(HttpClient):
    game = None

    def reset(self, data):
        answer = self.post("/games", data)
        self.game = answer["id"]
        return Reply(answer["board"])

    def step(self, action):
        answer = self.post(f"/games/{self.game}/moves", action)
        if answer.get("crashed"):
            raise EnvFailure("server_error", "the game crashed", answer["crashed"])
        return Reply(answer["board"], answer["score"], answer["over"], agent_error=answer.get("illegal"))

    def close(self):
        if self.game is not None:
            game, self.game = self.game, None
            self.post(f"/games/{game}/end", {})


class Player(EnvUser):
    client_class = GameClient

    @task
    def move(self):
        self.env.step({"column": self.rng.randrange(7)})
