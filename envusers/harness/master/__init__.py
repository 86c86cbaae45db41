"""The part of a Locust process that starts runs, schedules their episodes and writes their results."""
