from envusers import OpenEnvUser, lognormal, task


class Shopper(OpenEnvUser):
    turns = (3, 20)
    wait_time = lognormal(median_s=4, p90_s=15)
    reset_data = [{"scenario": "shop", "task_idx": i} for i in range(10)]

    @task(3)
    def search(self):
        self.env.call_tool("search_products", {"query": "lamp"})

    @task
    def view_cart(self):
        self.env.call_tool("get_cart")
