"""Write structured logs to standard error. A `request_id` follows a request across services."""

import logging
import re
import sys
import traceback
import uuid

import structlog


def configure_logs(service: str, level: str, sees_text: bool = False) -> None:
    """Log lines for people on a terminal, and JSON anywhere else.

    An exception's message may quote a prompt, so a service that `sees_text` (handles users'
    prompts) logs only the exception's class and traceback.
    """
    on_terminal = sys.stderr.isatty()
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(
                "%H:%M:%S" if on_terminal else "iso", utc=not on_terminal
            ),
            lambda _logger, _method, event: {"service": service, **event},
            structlog.processors.ExceptionRenderer(_traceback_without_messages)
            if sees_text
            else structlog.processors.format_exc_info,
            structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
            if on_terminal
            else structlog.processors.JSONRenderer(),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(
            logging.getLevelNamesMapping()[level.upper()]
        ),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),  # one write, so lines never mix
        cache_logger_on_first_use=True,
    )
    # Below warnings, libraries log headers and bodies.
    logging.basicConfig(handlers=[_Forwarder()], level=logging.WARNING, force=True)
    sys.excepthook = lambda *info: structlog.get_logger().critical("crashed", exc_info=info)


def new_request_id() -> str:
    return uuid.uuid4().hex[:16]


def bind_request_id(offered: object) -> str:
    """Attach a request id to this context's log lines, and return the id.

    `offered` is the client's own id. It is used if it is short and plain, or else a new one is
    made.
    """
    is_plain = isinstance(offered, str) and re.fullmatch(r"[\w.:-]{1,64}", offered, re.ASCII)
    request_id = str(offered) if is_plain else new_request_id()
    structlog.contextvars.bind_contextvars(request_id=request_id)
    return request_id


def current_request_id() -> str | None:
    return structlog.contextvars.get_contextvars().get("request_id")


class _Forwarder(logging.Handler):
    """This handler passes libraries' log records on to structlog."""

    def emit(self, record: logging.LogRecord) -> None:
        headline = record.getMessage().strip()
        if record.name == "asyncio":  # it goes on to quote the call's arguments and the exception
            headline = re.split(r"[(\n]", headline)[0]
        structlog.get_logger().log(
            record.levelno, headline, logger=record.name, exc_info=record.exc_info
        )


def _traceback_without_messages(exc_info: structlog.typing.ExcInfo) -> str:
    """Format a traceback with its causes and groups' members, but none of their messages."""
    lines: list[str] = []
    pending: list[BaseException | None] = [exc_info[1]]
    seen = set()
    while pending:
        if (error := pending.pop()) is None or id(error) in seen:
            continue
        seen.add(id(error))
        lines += [*traceback.format_tb(error.__traceback__), f"{type(error).__qualname__}\n"]
        pending += [error.__cause__ or error.__context__, *getattr(error, "exceptions", ())]
    return "".join(lines)
