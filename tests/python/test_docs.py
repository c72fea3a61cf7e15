"""The README and the docs: their snippets run, and their links and flags exist."""

import re
import shlex
from functools import cache
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import ranks
import thresher.torch

ROOT = Path(__file__).parents[2]
PAGES = {
    path: path.read_text()
    for path in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
}


def snippets(language):
    found = [
        pytest.param(
            code,
            id=f"{path.name}-{number}",
            marks=[pytest.mark.slow] if "accelerator" in code else [],
        )
        for path, text in PAGES.items()
        for number, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", text, re.S | re.M))
        if not re.match(r"# \w+\.py", code)  # test_guide.py runs the whole scripts.
    ]
    assert found, f"no page has a snippet of {language}"  # pytest would skip the test.
    return found


def attached(code, names):
    """The count of shared weights that training has moved."""
    module, optimizer = names["model"], names["optimizer"]
    start = module.weight.detach().clone()
    exec(code, names)
    for _ in range(names["replica"].step, 20):
        module(torch.randn(4, 100)).square().sum().backward()
        optimizer.step()
    names["replica"].finish()
    return int((module.weight != start).sum()), names["replica"].step


def run_snippet(rank, code, path):
    """Supplies what a snippet takes for granted, and trains with the model that it leaves."""
    module = torch.nn.Linear(100, 100)
    optimizer = torch.optim.AdamW(module.parameters())
    names = {"thresher": thresher, "torch": torch, "model": module, "optimizer": optimizer}
    names |= {"DistributedDataParallel": DistributedDataParallel, "path": path, "directory": path}
    names |= {"scaler": torch.amp.GradScaler("cpu"), "weights": module.state_dict(), "moments": {}}
    if "attach(" in code:
        with thresher.Server(metrics_listen=None) as shard:
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
            return attached(code, names | {"servers": shard.address, "scheduler": scheduler})
    if "model = " not in code:
        names["model"] = DistributedDataParallel(module)
    if "hook." in code and "hook = " not in code:
        names["hook"] = thresher.torch.register(names["model"])
    if "accelerator" in code:
        from accelerate import Accelerator

        names["accelerator"] = Accelerator(cpu=True)
    exec(code, names)
    names["model"](torch.randn(4, 100)).square().sum().backward()
    return int(module.weight.grad.count_nonzero()), names.get("stats") and names["stats"].selected


@pytest.mark.parametrize("code", snippets("python"))
def test_python_snippet_runs(code, tmp_path):
    [(nonzero, selected)] = ranks.run(run_snippet, 1, code, tmp_path)
    if "thresher.Client(" in code:
        assert selected > 0
    elif "attach(" in code:
        assert nonzero > 0
        assert selected == 20
    else:
        # 1% of the layer, or what 150 times fewer bytes can hold at 2.5 bits each way.
        assert 0 < nonzero <= (101 if "density=0.01" in code else 860)


@pytest.mark.parametrize("session", snippets("console"))
def test_command_prints_what_is_shown(session):
    command, _, output = session.partition("\n")
    assert ranks.launch("-m", *shlex.split(command.removeprefix("$ "))) == output


@cache
def usage(command):
    return ranks.launch("-m", "thresher", command, "--help")


def test_flags_exist():
    pattern = r"\bthresher (up|pull|url|forget|serve|doctor|status|keygen|bench|plan)\b([^`\n|]*)"
    flags = {
        (command, flag)
        for text in PAGES.values()
        for command, rest in re.findall(pattern, text.replace("\\\n", " "))
        for flag in re.findall(r"--[a-z-]+", rest)
    }
    assert len(flags) > 15
    assert [pair for pair in flags if not re.search(rf"{pair[1]}\s", usage(pair[0]))] == []


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_links_lead_somewhere():
    broken, count = [], 0
    for page, text in PAGES.items():
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            count += 1
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert count > len(PAGES)
    assert broken == []


def test_the_index_lists_every_page():
    index = PAGES[ROOT / "docs/README.md"]
    pages = [page.relative_to(ROOT / "docs") for page in ROOT.glob("docs/*/*.md")]
    assert pages
    assert [page for page in pages if f"({page})" not in index] == []
