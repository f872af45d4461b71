"""Opens files inside a graph: mapped into memory, or a range of bytes at a time.

TensorFlow's ops for both take the file's name and size as attributes, fixed when the graph is
built. For what is known only as the graph runs, a graph of that one op is encoded on the spot and
run by `DatasetFromGraph`. Only a name and numbers go into it, never a graph from the cache.
"""

from typing import Any

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.graph_pb2 import GraphDef

from materialize.reading.rows import FileLayout
from materialize.storage.block import Span

_VARIANT = tf.variant.as_datatype_enum


def map_file(path: str, dtype: tf.DType, shape: tuple[int, ...]) -> tf.Tensor:
    """The start of a file as a tensor. Call it in a dataset's function, never eagerly."""
    # The node's name is all that a "wrong length" error says of the file.
    name = path.rsplit("/", 1)[-1]
    tensor = tf.raw_ops.ImmutableConst(dtype=dtype, shape=shape, memory_region_name=path, name=name)
    # Folding would copy the whole file.
    return _never_folded(tensor)


def _never_folded(tensor: tf.Tensor) -> tf.Tensor:
    """Constant folding skips nodes with this private attribute."""
    tensor.op._set_attr("_scoped_allocator", AttrValue(list=AttrValue.ListValue(i=[])))
    return tensor


def map_file_named_later(
    path: tf.Tensor, dtype: tf.DType, rows: tf.Tensor, row_shape: tuple[int, ...]
) -> tf.Tensor:
    first = _message("TensorShapeProto", dim=_message("TensorShapeProto.Dim", size=rows))
    # Joining two messages merges them.
    shape = tf.strings.join([first, tf.TensorShape(row_shape).as_proto().SerializeToString()])
    node = _node(
        "value",
        "ImmutableConst",
        dtype=_type(dtype).SerializeToString(),
        shape=_message("AttrValue", shape=shape),
        memory_region_name=_message("AttrValue", s=path),
    )
    (value,) = tf.raw_ops.DatasetToSingleElement(
        dataset=_dataset(GraphDef(), [node], dtype), output_types=[dtype], output_shapes=[None]
    )
    return tf.ensure_shape(value, (None, *row_shape))


def read_range(path: tf.Tensor, start: tf.Tensor, size: tf.Tensor) -> tf.data.Dataset:
    """Reads one or more bytes from any of TensorFlow's file systems. Unlike the dataset op, seeks.

    The bytes come as a dataset's one element: the op that would take them out counts as state, and
    no iterator that runs it can be checkpointed. Call this in `map`, which reports a read past the
    end as an error. Other stages would take it for the end of the epoch.
    """
    graph, strings = GraphDef(), _types(tf.string)
    graph.node.add(name="queue", op="FIFOQueueV2", attr={"component_types": strings})
    graph.node.add(
        name="put", op="QueueEnqueueV2", input=["queue", "path"], attr={"Tcomponents": strings}
    )
    graph.node.add(name="close", op="QueueCloseV2", input=["queue", "^put"])
    text = _message("TensorProto", dtype=tf.string.as_datatype_enum, string_val=path)
    # The node's name is all that a read past the end says of the file.
    name = tf.strings.regex_replace(path, r"(?s)^.*/(.*)", r"reading/\1/is_it_cut_short")
    string = _type(tf.string).SerializeToString()
    nodes = [
        _node(
            "reader",
            "FixedLengthRecordReaderV2",
            header_bytes=_message("AttrValue", i=start),
            record_bytes=_message("AttrValue", i=size),
        ),
        _node("path", "Const", dtype=string, value=_message("AttrValue", tensor=text)),
        _message("NodeDef", name=name, op="ReaderReadV2", input=["reader", "queue", "^close"]),
        _node("value", "Identity", name + ":1", T=string),
    ]
    variant = _dataset(graph, nodes, tf.string)
    return tf.data.experimental.from_variant(variant, tf.TensorSpec((), tf.string))


def _type(dtype: tf.DType) -> AttrValue:
    return AttrValue(type=dtype.as_datatype_enum)


def _types(dtype: tf.DType) -> AttrValue:
    return AttrValue(list=AttrValue.ListValue(type=[dtype.as_datatype_enum]))


def _message(kind: str, **fields: Any) -> tf.Tensor:
    """Encodes a protocol buffer, as a batch of one. A list is a repeated field."""
    values = [
        tf.constant([[value]])
        if isinstance(value, str | bytes | int)
        else tf.reshape(value, (1, -1))
        for value in fields.values()
    ]
    sizes = [[value.shape[1] for value in values]]
    return tf.io.encode_proto(sizes, values, list(fields), f"tensorflow.{kind}")


def _node(name: str, op: str, source: tf.Tensor | None = None, **attrs: Any) -> tf.Tensor:
    entries = [_message("NodeDef.AttrEntry", key=key, value=value) for key, value in attrs.items()]
    inputs = {} if source is None else {"input": source}
    return _message("NodeDef", name=name, op=op, attr=entries, **inputs)


def _dataset(graph: GraphDef, nodes: list[tf.Tensor], dtype: tf.DType) -> tf.Tensor:
    """Runs the graph, and returns a dataset that holds the output of the node named "value"."""
    any_shape = AttrValue(list=AttrValue.ListValue(shape=[tf.TensorShape(None).as_proto()]))
    attrs = {"Toutput_types": _types(dtype), "output_shapes": any_shape}
    graph.node.add(name="dataset", op="TensorDataset", input=["value"], attr=attrs)
    attrs = {"T": _type(tf.variant), "index": AttrValue(i=0)}
    graph.node.add(name="result", op="_Retval", input=["dataset"], attr=attrs)
    encoded = tf.strings.join([_message("GraphDef", node=nodes), graph.SerializeToString()])
    return tf.raw_ops.DatasetFromGraph(graph_def=tf.reshape(encoded, ()))


def map_shards(spans: list[Span], layouts: list[FileLayout]) -> tf.data.Dataset:
    """One element: for each span, an optional that holds its files as tensors.

    Tracing an op for each file takes a second at 256 shards, and TensorFlow then copies them all
    many times for each new iterator. So they are a graph of their own, which one op runs.

    Call it in a dataset's function. It is a dataset because the op that would take the element out
    counts as state, which no checkpoint allows.
    """
    graph = GraphDef()
    shards = [_add_shard(graph, f"{number}", span, layouts) for number, span in enumerate(spans)]
    stacked = graph.node.add(name="shards", op="Pack", input=shards)
    stacked.attr["T"].type, stacked.attr["N"].i = _VARIANT, len(shards)
    dataset = graph.node.add(name="dataset", op="TensorDataset", input=[stacked.name])
    dataset.attr["Toutput_types"].list.type.append(_VARIANT)
    dataset.attr["output_shapes"].list.shape.add().dim.add(size=len(shards))
    result = graph.node.add(name="result", op="_Retval", input=[dataset.name])
    result.attr["T"].type, result.attr["index"].i = _VARIANT, 0
    # No constant can hold a dataset.
    variant = _never_folded(tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString()))
    return tf.data.experimental.from_variant(variant, tf.TensorSpec([len(shards)], tf.variant))


def _add_shard(graph: GraphDef, name: str, span: Span, layouts: list[FileLayout]) -> str:
    files = []
    for number, layout in enumerate(layouts):
        # The node's name is all that a "wrong length" error says of the file.
        file = graph.node.add(name=f"{name}/{number}/{layout.name_in(span)}", op="ImmutableConst")
        file.attr["dtype"].type = layout.dtype.as_datatype_enum
        file.attr["memory_region_name"].s = span.url(layout.name_in(span)).encode()
        for size in layout.shape_in(span):
            file.attr["shape"].shape.dim.add(size=size)
        files.append(file.name)
    shard = graph.node.add(name=name, op="OptionalFromValue", input=files)
    shard.attr["Toutput_types"].list.type.extend(one.dtype.as_datatype_enum for one in layouts)
    return name
