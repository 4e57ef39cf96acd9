"""Plans a preset for two cards over gRPC: python grpc_plan.py [HOST:PORT] [PRESET]

The address is a gateway's gRPC port, or that of `evener planner`.
"""

import os
import sys

import grpc

from evener.v1 import inventory_pb2, planner_pb2, planner_pb2_grpc


def main(address: str = "127.0.0.1:8081", preset: str = "qwen3.8-flash-next:IQ3_S") -> None:
    key = os.environ.get("EVENER_API_KEY") or os.environ.get("EVENER_CLUSTER_TOKEN", "")
    cards = [
        inventory_pb2.Device(id="gpu0", name="RTX 3090", pcie_gen=4, pcie_width=16),
        inventory_pb2.Device(id="gpu1", name="RTX 3060", pcie_gen=3, pcie_width=4),
    ]
    host = inventory_pb2.Host(name="rig", ram_gib=128, devices=cards)
    request = planner_pb2.PlanRequest(
        preset=preset,
        inventory=inventory_pb2.Inventory(hosts=[host]),
        options=planner_pb2.PlanOptions(slots=1, context=32768),
    )
    with grpc.insecure_channel(address) as channel:
        ranking = planner_pb2_grpc.PlannerStub(channel).Plan(
            request, metadata=(("authorization", f"Bearer {key}"),)
        )
    for plan in ranking.plans:
        stages = ", ".join(f"{s.device} {s.first_layer}-{s.end_layer - 1}" for s in plan.stages)
        print(f"{stages}: prefill {plan.prompt_tps:.0f}, decode {plan.decode_tps:.1f} tok/s")
    print(*ranking.warnings, *ranking.left_out, sep="\n")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except grpc.RpcError as error:
        sys.exit(f"{error.code().name}: {error.details()}")
