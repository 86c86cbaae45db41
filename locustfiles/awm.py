"""Agent World Model's stress workload, with real tool calls. --verify adds the code verifier before `done`."""

from envusers import OpenEnvUser, task

SCENARIOS = (
    "e_commerce_33",
    "inventory_management_7",
    "document_management_5",
    "billing_payments_3",
    "hris_employee_management_1",
)
TASKS = 10


class AwmAgent(OpenEnvUser):
    # Scenarios and tasks both repeat. The task shifts by one every ten episodes, so each scenario gets every task.
    reset_data = [
        {"scenario": SCENARIOS[i % len(SCENARIOS)], "task_idx": (i + i // TASKS) % TASKS}
        for i in range(len(SCENARIOS) * TASKS)
    ]

    @task
    def call_a_tool(self) -> None:
        self.env.act()
