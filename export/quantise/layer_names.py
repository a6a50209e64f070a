"""Maps ONNX nodes and export failures back to the layers of the user's module, for messages."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch
from torch import Tensor, nn


def describe_layer(qualified_name: str, layer: nn.Module) -> str:
    """Describe `layer` for a message. An empty `qualified_name` denotes the top-level module."""
    class_name = type(layer).__name__
    if qualified_name:
        return f"layer {qualified_name} ({class_name})"
    return f"the forward method of {class_name}"


def describe_nodes(model: onnx.ModelProto, module: nn.Module | None) -> list[str]:
    """Describe the layer of `module` that produced each node, or the node if `module` is None."""
    if module is None:
        return [f"node {node.name or node.output[0]} ({node.op_type})" for node in model.graph.node]
    layers_by_name = dict(module.named_modules())
    names = [_find_layer_name(node.name, layers_by_name) for node in model.graph.node]
    return [describe_layer(name, layers_by_name[name]) for name in names]


def _find_layer_name(node_name: str, layers_by_name: dict[str, nn.Module]) -> str:
    """Return the innermost layer in the scopes of a name such as "/body/blocks/blocks.3/Conv"."""
    scopes = node_name.split("/")[1:-1]
    # Skip the scopes of the wrappers around the module.
    for wrapper_name in ("network", "body"):
        if scopes[:1] == [wrapper_name]:
            del scopes[0]

    name_parts: list[str] = []
    for scope in scopes:
        container_name, _, child_index = scope.partition(".")
        # The scope of a container's child repeats the name of the container.
        if child_index and container_name == (name_parts or ["body"])[-1]:
            name_parts.append(child_index)
        else:
            name_parts.append(scope)

    # The empty name always matches the module itself.
    while ".".join(name_parts) not in layers_by_name:
        name_parts.pop()
    return ".".join(name_parts)


def describe_unexportable_layer(
    module: nn.Module,
    run_network: Callable[[], object],
    export_layer: Callable[[nn.Module, Sequence[Tensor]], object],
) -> str:
    """Describe the innermost layer that `run_network` calls, and for which `export_layer` fails."""
    # A forward hook runs when its module returns, so inner layers precede their parents.
    calls: list[tuple[nn.Module, tuple[Tensor, ...]]] = []

    def record_call(layer: nn.Module, inputs: tuple[Tensor, ...], _output: Any) -> None:
        calls.append((layer, inputs))

    hooks = [layer.register_forward_hook(record_call) for layer in module.modules()]
    with torch.no_grad():
        run_network()
    for hook in hooks:
        hook.remove()

    names_by_layer = {layer: name for name, layer in module.named_modules()}
    for layer, inputs in calls:
        try:
            export_layer(layer, inputs)
        except Exception:
            return describe_layer(names_by_layer[layer], layer)
    return describe_layer("", module)
