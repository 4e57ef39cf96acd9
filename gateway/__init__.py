"""The gateway takes clients' requests, and runs them on a pipeline of workers.

Each package imports only those below it:

    api/         REST and gRPC
    engine/      a request's way from text to tokens and back; `core.py` holds the loop
    cluster/     which workers are there, the plan, and the pipeline that is loaded on them
    monitoring/  status, metrics and the dashboard
    scheduler/   which tokens run next
    text/        tokenizers, chat templates, tool calls and grammars
"""
