"""The HParams tab, asked through TensorBoard's own back end as its page asks."""

import pytest
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import api_pb2, backend_context, get_experiment, list_session_groups

import nnode

pytestmark = pytest.mark.usefixtures("no_figures")


def sorted_column(folder, key):
    """The values of a column, sorted, under the filter that the page starts with for its type."""
    events = EventMultiplexer().AddRunsFromDirectory(str(folder))
    events.Reload()
    context = backend_context.Context(TBContext(data_provider=MultiplexerDataProvider(events, str(folder))))
    shared = RequestContext(), context, ""
    experiment = get_experiment.Handler(*shared, api_pb2.GetExperimentRequest()).run()
    (info,) = [info for info in experiment.hparam_infos if info.name == key]
    request = api_pb2.ListSessionGroupsRequest(slice_size=99, allowed_statuses=[api_pb2.STATUS_UNKNOWN])
    column = request.col_params.add(hparam=key, order=api_pb2.ORDER_ASC)
    if info.HasField("domain_discrete"):
        column.filter_discrete.CopyFrom(info.domain_discrete)
    elif info.type == api_pb2.DATA_TYPE_FLOAT64:
        column.filter_interval.max_value = 1e300
    else:
        column.filter_regexp = ".*"
    cells = [
        group.hparams[key] for group in list_session_groups.Handler(*shared, request).run().session_groups
    ]
    return [getattr(cell, cell.WhichOneof("kind")) for cell in cells]


@pytest.mark.parametrize(
    ("key", "choices", "column"),
    [
        ("train.batch_size", ["all", 32], ["32", "all"]),
        ("train.batch_size", [16, 8], [8, 16]),
        ("train.mixed_precision", [True, False], [False, True]),
        ("train.optimizer", ["sgd", ["adam", "sgd"]], ["adam, sgd", "sgd"]),
    ],
)
def test_a_sweeps_column_sorts_and_filters(toy, key, choices, column):
    nnode.sweep(toy, {f"sweep.space.{key}": choices, "train.steps": 4}, out="sweep", allow_code=True)
    assert sorted_column("sweep", key) == column
    nnode.resume("sweep/trial-001", {"train.steps": 6}, allow_code=True)
    assert set(sorted_column("sweep", key)) == set(column)


def test_separate_runs_sort_by_batch_size(toy):
    for size in ("all", 8):
        nnode.train(toy, {"train.batch_size": size, "train.steps": 2}, allow_code=True)
    assert sorted_column("runs", "train.batch_size") == [8, 45]
