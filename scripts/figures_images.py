"""MNIST: trained on 5,000 digits, and tested on the 10,000 test digits."""

from functools import partial

from measuring import main, train
from safetensors.numpy import load_file


def mnist(kind, data):
    test = {"file": data / "images/t10k-images-idx3-ubyte.gz"}
    images = {"file": data / "images/mnist_5k.csv.gz", "test": test}
    run = train({"task": "classification", "data": images, "model": {"kind": kind}})
    weights = sum(array.size for array in load_file(run.path / "model.safetensors").values())
    yield f"MNIST, {kind} of {weights:,} weights, test accuracy", run.metrics["test"]["accuracy"], run.seconds


main({kind: partial(mnist, kind) for kind in ("resnet", "neural_ode")})
