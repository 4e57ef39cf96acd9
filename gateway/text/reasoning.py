"""Models mark off their reasoning in these ways."""

from dataclasses import dataclass

from gateway.text.chat import EFFORTS
from gateway.text.markup import Pieces, tags


@dataclass(frozen=True)
class ReasoningFormat:
    start: str
    end: str  # one token in the vocabularies that have it
    after_end: str = ""  # what the model then writes, before its answer or its calls
    answer_start: str = ""
    # Other markup around the answer, which is dropped. With any, reasoning may also start again.
    framing: tuple[str, ...] = ()
    # If set, `start` is a header that may name any of these. The first is the one for reasoning.
    channels: tuple[str, ...] = ()
    is_required: bool = False  # whether every reply starts with it, unasked
    message_field: str = "reasoning_content"  # where the chat template looks for it
    efforts: tuple[str, ...] = EFFORTS

    @property
    def closing(self) -> str:
        """Return the text that is forced into a reply when its reasoning budget is spent."""
        return self.end + self.after_end

    @property
    def dropped(self) -> tuple[str, ...]:
        """Return the markup that may stand in the answer, and is no part of it."""
        return tuple(filter(None, (self.after_end.strip(), self.answer_start, *self.framing)))

    @property
    def tags(self) -> Pieces:
        """Return the distinct tags, such as `<think>`, in all of this format's markup."""
        return tags(self.start, self.end, *self.dropped)


THINK = ReasoningFormat("<think>", "</think>", after_end="\n\n")

# The first whose start is in a model's chat template is used.
REASONING_FORMATS = (
    ReasoningFormat(  # gpt-oss's Harmony
        "<|channel|>analysis<|message|>",
        "<|end|>",
        after_end="<|start|>assistant",
        answer_start="<|channel|>final<|message|>",
        framing=("<|channel|>commentary", "<|end|>"),
        channels=("analysis", "final", "commentary"),
        is_required=True,
        message_field="thinking",
        efforts=("low", "medium", "high"),
    ),
    ReasoningFormat("<|channel>thought", "<channel|>", framing=("<channel|>",)),  # Gemma 4
    ReasoningFormat("[THINK]", "[/THINK]"),  # Mistral
    THINK,
)


def find_reasoning_format(template: str) -> ReasoningFormat | None:
    """Return the first format whose start marker occurs in a chat template's source, if any."""
    return next((each for each in REASONING_FORMATS if each.start in template), None)
