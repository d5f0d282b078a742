"""Which framework a trunk needs, and its first weights in that framework."""

from mpsoftmax.face.trunks.architectures import Kind, TrunkSpec
from mpsoftmax.face.trunks.model import Model, random_model
from mpsoftmax.face.trunks.user_code import framework_of_network


def framework_of(spec: TrunkSpec) -> str | None:
    """`torch` or `gluon`, or None if both can build the trunk."""
    if spec.kind is Kind.USER_CODE:
        return framework_of_network(spec)
    return {Kind.VIT: "torch", Kind.ONNX: "torch", Kind.SYMBOL: "gluon"}.get(spec.kind)


def initial_model(spec: TrunkSpec, seed: int) -> Model:
    """A user's trunk starts with the weights that its function gives it, which may be trained."""
    if spec.kind is not Kind.USER_CODE:
        return random_model(spec, seed)
    if framework_of(spec) == "torch":
        from mpsoftmax.face.trunks import torch

        return torch.users_model(spec, seed)
    from mpsoftmax.face.trunks import gluon_graph

    return gluon_graph.users_model(spec, seed)
