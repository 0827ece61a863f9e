"""Draw the image, stopping and steady-state pages' pictures. Name some to draw only those."""

import io
import sys
import tempfile

import torch
from matplotlib.figure import Figure
from measuring import ROOT
from PIL import Image

sys.path.insert(0, str(ROOT))
import nnode
from nnode.data.builtin import simulate
from nnode.runs.figures import draw


def trained(example, **train):
    with tempfile.TemporaryDirectory() as folder:
        overrides = {f"train.{key}": value for key, value in train.items()}
        return nnode.train(ROOT / f"configs/{example}.yaml", overrides, out=f"{folder}/run").model


@torch.no_grad()
def first_plot(task):
    return draw(task.results().plots[0])


def exercise():
    return first_plot(trained("stopping_mlp", steps=2000))


def phases():
    return first_plot(trained("steady_states_mlp"))


def channels():
    """An image of each class, and the channel of its state that the flow changes most, block by block."""
    network = trained("images_resnet").network
    examples = simulate("shapes").groupby("label").first()
    images = torch.tensor(examples.to_numpy(), dtype=torch.float32).view(-1, 1, 16, 16)
    with torch.no_grad():
        states = network.model.flow.trajectory(network.model.lift(network.standardise(images)))
    states = states[:, :, (states[-1] - states[0]).std((0, 2, 3)).argmax()]
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots(len(images), 1 + len(states), subplot_kw={"xticks": [], "yticks": []})
    for row, label, image, path in zip(axes, examples.index, images, states.transpose(0, 1), strict=True):
        row[0].imshow(image[0], cmap="gray")
        row[0].set_ylabel(label)
        for panel, state in zip(row[1:], path, strict=True):
            panel.imshow(state, vmin=states.min(), vmax=states.max())
    titles = ["image", "lifted", *(f"block {block}" for block in range(1, len(states)))]
    for panel, title in zip(axes[0], titles, strict=True):
        panel.set_title(title, fontsize=9)
    figure.savefig(png := io.BytesIO(), dpi=100)
    return png.getvalue()


for picture in (exercise, phases, channels):
    if picture.__name__ in sys.argv[1:] or len(sys.argv) == 1:
        small = Image.open(io.BytesIO(picture())).convert("RGB").quantize(96)
        small.save(ROOT / f"docs/pictures/{picture.__name__}.png", optimize=True)
