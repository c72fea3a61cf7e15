"""Makes the picture of the page for the README, from a run of about two minutes:

    PYTHONPATH=build/python:examples/pytorch python tests/page/picture.py docs/plots/page.png

Four workers of unequal speed train the example's CNN on Fashion-MNIST. One is killed and replaced.
Each has a host name of its own, which needs user namespaces.
"""

import io
import itertools
import socket
import sys
import tempfile
import time

from PIL import Image

import browser
import processes

# The seconds to which each worker's steps are padded.
WORKERS = {"lab-1": 0.1, "lab-2": 0.12, "cloud-spot": 0.2, "laptop": 0.4}
WIDTH = 1100


def train(host):
    import torch
    from torch.nn.functional import cross_entropy

    import cnn
    import thresher.torch

    socket.sethostname(host)
    images, labels = cnn.load(cnn.DATA, "train")
    test_images, test_labels = (each[:500] for each in cnn.load(cnn.DATA, "t10k"))
    model = cnn.make_model()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-4)
    place = {"job": "fashion-cnn", "world_size": len(WORKERS)}
    replica = thresher.torch.attach(model, optimizer, elastic=True, **place)
    sampler = thresher.torch.BatchSampler(replica, len(labels), 32)
    for count, rows in enumerate(rows for _epoch in itertools.count() for rows in sampler):
        end = time.monotonic() + WORKERS[host]
        loss = cross_entropy(model(images[rows]), labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        replica.log(loss=loss)
        if host == "lab-2" and count % 40 == 0:
            with torch.no_grad(), replica.shared_weights():
                replica.log(accuracy=(model(test_images).argmax(1) == test_labels).float().mean())
        time.sleep(max(0, end - time.monotonic()))


def record(path):
    with tempfile.TemporaryDirectory() as directory, processes.Hub(directory) as hub:

        def start(host):
            namespace = ["unshare", "--map-root-user", "--uts"]
            return hub.worker(*namespace, sys.executable, __file__, "--host", host)

        def run_to(step):
            while not any(job["step"] >= step for job in hub.jobs()):
                assert all(each.poll() is None for each in workers.values()), "a worker has failed"
                time.sleep(0.5)

        hub.start()
        workers = {host: start(host) for host in WORKERS}
        run_to(350)
        workers.pop("cloud-spot").kill()
        run_to(450)
        workers["cloud-spot"] = start("cloud-spot")
        with browser.chromium() as driver:
            run_to(900)
            page = browser.Page(driver)
            page.emulate(WIDTH, 600)
            page.open(hub.page)
            page.emulate(WIDTH, page.each("body", "e.offsetHeight")[0], scale=1.5)
            screen = Image.open(io.BytesIO(driver.get_screenshot_as_png()))
    few = screen.convert("RGB").quantize(255, Image.Quantize.MAXCOVERAGE, kmeans=1)
    few.save(path, optimize=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--host", host]:
            train(host)
        case [path]:
            record(path)
        case _:
            sys.exit(__doc__)
