"""A few words for changing an ONNX graph."""

from typing import Any

import numpy as np
import onnx_ir as ir


class Editor:
    """Adds constants, and nodes before the one that is its `place`."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph, self.place = graph, graph[0]
        self._constants: dict[Any, ir.Value] = {}

    def constant(self, value: Any, dtype: Any = None) -> ir.Value:
        """Equal ones are stored once."""
        array = np.array(value, dtype, order="C")
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._constants:
            name = f"packed/{len(self._constants)}"
            self._constants[key] = ir.val(
                name, ir.tensor(array).dtype, array.shape, const_value=ir.tensor(array, name=name)
            )
            self.graph.register_initializer(self._constants[key])
        return self._constants[key]

    def node(self, operator: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        self.graph.insert_before(self.place, node := ir.node(operator, inputs, attributes))
        return node.outputs[0]


def array_of(value: ir.Value | None) -> np.ndarray | None:
    """A constant's values."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def only_user(value: ir.Value) -> ir.Node | None:
    """The node that reads `value`, if nothing else does."""
    uses = list(value.uses())
    return uses[0].node if len(uses) == 1 and not value.is_graph_output() else None
