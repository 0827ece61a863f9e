"""The config of `task: classification`."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from nnode.config.base import Count, Fraction, Positive, Source
from nnode.config.model import NetworkSettings, parse_activation
from nnode.config.run import RunConfig
from nnode.errors import ConfigError
from nnode.tasks.supervised.data_settings import SupervisedData
from nnode.tasks.supervised.model_settings import TableMLP, TableModel


def _class_weights(value: object) -> object:
    if isinstance(value, dict):
        # YAML reads the labels 1 and true as a number and a boolean.
        return {str(label): weight for label, weight in value.items()}
    if value not in (None, "balanced"):
        raise ValueError("must be balanced, or labels with their weights as in {fraud: 20}")
    return value


class ClassificationData(SupervisedData):
    """A table with a row for each example, or a file of images."""

    class_weights: Annotated[
        dict[str, Positive] | Literal["balanced"] | None, BeforeValidator(_class_weights)
    ] = None
    """`balanced` makes every class count equally in the loss; `{fraud: 20}` weighs labels one by one."""
    smoothing: Fraction | None = None
    """The share of each label that the cross-entropy spreads over all classes, so that a small table cannot
    make the model certain. The default is 5 over the training rows, and at most 0.02."""
    merge_spellings: bool = True
    """Whether labels such as `yes`, `Yes` and `YES` are one class. Symbols such as `Aa` and `mW`
    always keep their case."""
    image: Annotated[list[Count], Field(min_length=2, max_length=3)] | Literal[False] | None = None
    """The shape of the image in each row of a flat file: [28, 28], [32, 32, 3] or [3, 32, 32].
    Square pictures are recognised without it, and `false` prevents that."""
    labels: Source | None = None
    """The IDX or NumPy file with the labels of `file`'s images. By default it is found by its name."""
    jitter: Annotated[float, Field(ge=0, le=0.5)] | None = None
    """The strength of the random affine transform (shift, rotation, stretch) that most training images get at
    each step. The default is 0.15, and 0 turns it off. Validation and test images are never transformed."""


class Config(RunConfig):
    task: Literal["classification"]
    """What is learned."""
    data: ClassificationData
    """The table or images, and their split."""
    model: TableModel = Field(default_factory=TableMLP)
    """The network."""

    @property
    def ends_on_sigmoid(self) -> bool:
        """Whether the outputs are scores between 0 and 1, and not logits."""
        return self._output_activation() == "sigmoid"

    def _output_activation(self) -> str:
        spec = self.model.output_activation if isinstance(self.model, NetworkSettings) else None
        return parse_activation(spec or "identity")[0]

    @model_validator(mode="after")
    def _outputs_give_probabilities(self) -> Self:
        if self._output_activation() not in ("identity", "sigmoid"):
            raise ConfigError(
                "A classifier's outputs must give probabilities. Leave model.output_activation out, "
                "which gives a softmax, or set it to sigmoid.",
                "model.output_activation",
            )
        return self
