from pathlib import Path
from envusers.runs.load import load_run

run = load_run(Path("runs/before"))
print(run.summary["verdict"], run.tally.ops["reset"].ms.percentile(99.9))
failed = [episode for episode in run.episodes() if episode["outcome"] == "failed"]
