"""`altopt plan` beside the peak that `altopt compare` measures, on three architectures. It downloads the models."""

import json

import pytest
import torch

from altopt.cli import main

MODELS = {
    "llama": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "distilbert/distilgpt2",
    "neox": "EleutherAI/pythia-70m",
}
METHODS = ("adamw", "galore-muon", "lora-adamw")
JOBS = {
    "plain": "--batch 3 --length 128",
    "checkpointed": "--batch 1 --length 192 --accumulate 2 --checkpointing",
    "unfitted-long": "--batch 2 --length 320 --rank 32",
    "unfitted-checkpointed": "--batch 5 --length 96 --checkpointing",
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("model", MODELS)
def test_estimate_over_the_measured_peak(side_by_side, toy, tmp_path, capsys, model, job):
    """The low-rank backward pass's overhead was fitted on the first two jobs, and the others' on other sizes."""
    if toy:
        pytest.skip("it needs the real models")
    options, results = ["--model", MODELS[model], *JOBS[job].split()], tmp_path / "results.json"
    assert main(["plan", *options]) == 0
    rows = {words[0]: words for words in map(str.split, capsys.readouterr().out.splitlines()) if words}
    compare = ["compare", *options, "--steps", "3", "--methods", *METHODS, "--json", str(results)]
    side_by_side.time({"compare": lambda: main(compare)}, warmup=0, least_rounds=1)
    for record in json.loads(results.read_text())["results"]:
        overhead, peak = (1e9 * float(size) for size in rows[record["method"]][-2:])
        estimate = peak - overhead * torch.cuda.is_available()  # On a GPU, `compare` counts tensors alone.
        side_by_side.bar(record["method"], estimate / record["peak_bytes"], at_least=0.9, at_most=1.1)
