"""The reference model as a baseline runs it: (rows, channels) float32 in, probabilities out."""

import json
from collections.abc import Callable
from functools import partial

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

from benchmarks import workload

Predict = Callable[[np.ndarray], np.ndarray]


def xgboost_head() -> Predict:
    """On one thread, since more cost more CPU and the cores are shared."""
    model = workload.reference_model()
    model.set_param("nthread", 1)
    return partial(model.inplace_predict, validate_features=False)


def onnxruntime_head() -> Predict:
    learner = json.loads(workload.reference_model().save_raw("json"))["learner"]
    forest, margins = learner["gradient_booster"]["model"], learner["learner_model_param"]
    base = json.loads(margins["base_score"])
    nodes, leaves = [], []
    for number, (tree, target) in enumerate(zip(forest["trees"], forest["tree_info"], strict=True)):
        fields = ("left_children", "right_children", "split_indices", "split_conditions")
        columns = zip(*(tree[it] for it in fields), tree["default_left"], strict=True)
        for node, (left, right, feature, value, missing_left) in enumerate(columns):
            if left < 0:
                nodes.append((number, node, "LEAF", 0, 0.0, 0, 0, 0))
                leaves.append((number, node, target, float(value)))
            else:
                split = (feature, float(value), left, right, int(missing_left))
                nodes.append((number, node, "BRANCH_LT", *split))
    node_keys = ["treeids", "nodeids", "modes", "featureids", "values", "truenodeids"]
    node_keys += ["falsenodeids", "missing_value_tracks_true"]
    keys = [f"nodes_{it}" for it in node_keys]
    keys += [f"target_{it}" for it in ("treeids", "nodeids", "ids", "weights")]
    columns = [*zip(*nodes, strict=True), *zip(*leaves, strict=True)]
    trees = helper.make_node(
        "TreeEnsembleRegressor",
        ["x"],
        ["margins"],
        domain="ai.onnx.ml",
        n_targets=len(base),
        base_values=[float(it) for it in base],
        **dict(zip(keys, columns, strict=True)),
    )
    graph = helper.make_graph(
        [trees, helper.make_node("Softmax", ["margins"], ["p"])],
        "reference",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [None, None])],
        [helper.make_tensor_value_info("p", TensorProto.FLOAT, [None, len(base)])],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda rows: session.run(None, {"x": rows})[0]


HEADS = {"xgboost": xgboost_head, "onnxruntime": onnxruntime_head}
