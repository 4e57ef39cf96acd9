"""Give advice on those flags of llama-server's that Evener spells differently, or does without."""

import re
from collections.abc import Iterable, Iterator, Mapping

from evener.errors import InputError

_FLAG = re.compile(r"--?[a-z][\w-]*")
_UNKNOWN = "leave it out: Evener has no such flag"
_PLACED = "leave it out: the planner places layers, and each card caches experts"
_NO_SAMPLER = "leave it out: Evener has no such sampler, and a fixed order"
_ADVICE = {
    "-m --model": "give the file first, as in `evener serve model.gguf`",
    "-hf -hfr --hf-repo -hff --hf-file": "give it first, as in `evener serve org/repo:Q4_K_M`",
    "-hft --hf-token": "set HF_TOKEN",
    "-c --ctx-size --kv-unified-per-slot": "write --context, which is for each slot",
    "-np --parallel": "write --slots",
    "-t -tb --threads-batch": "write --threads",
    "-b --batch-size -ub --ubatch-size": "write --chunk, or leave it to the planner",
    "-ctk --cache-type-k -ctv --cache-type-v": "write --kv, for K and V alike",
    "-dev --device -mg --main-gpu": "write --devices, with ids from `evener probe`",
    "--list-devices": "run `evener probe`",
    "-ts --tensor-split": "leave it to the planner, or write --layer-split, as first layers",
    "-fitt --fit-target": "write --reserve-gib",
    "-cram --cache-ram": "write --park-gib",
    "--rpc": "write --workers, and run `evener worker` on those hosts",
    "--rope-scale --rope-freq-scale --yarn-orig-ctx": "write --rope-scaling yarn:FACTOR",
    "--spec-type --spec-draft-n-max --draft-max --draft-n": "write --spec",
    "-md --model-draft --spec-draft-model": "write --spec and --draft, for a draft layer (MTP)",
    "-a": "write --alias",
    "-n --predict --n-predict": "write --max-tokens",
    "-s": "write --seed",
    "--temp": "write --temperature",
    "--top-nsigma": "write --top-n-sigma",
    "--typical": "write --typical-p",
    "--dry-sequence-breaker": "write --dry-sequence-breakers once, with a JSON list",
    "-rea": "write --reasoning",
    "--chat-template": "write --chat-template-file",
    "--ssl-cert-file": "write --tls-cert",
    "--ssl-key-file": "write --tls-key",
    "--cors-origins": "write --allow-origin",
    "-v --verbose -lv --verbosity --log-verbosity --log-disable": "write --log-level",
    "--log-file": "redirect standard error",
    "--offline": "set HF_HUB_OFFLINE=1",
    "--models-preset": "write --config, with `models:`",
    "-ngl --gpu-layers --n-gpu-layers -ot --override-tensor -cmoe --cpu-moe": _PLACED,
    "-ncmoe --n-cpu-moe --moe-cache-mib -sm --split-mode -fit --fit": _PLACED,
    "-fa --flash-attn --jinja -cb --cont-batching --metrics": "leave it out: it is always on",
    "--cache-prompt --cache-reuse": "leave it out: cached prefixes are always reused",
    "--reasoning-format": "leave it out: reasoning always comes in its own field",
    "--no-context-shift --no-warmup --no-webui --no-ui": "leave it out",
    "--slot-save-path": "write --disk-cache-gib, which saves and restores by itself",
    "-kvu --kv-unified": "leave it out, as the slots always share a pool: see --kv-tokens",
    "--swa-full --numa --keep --no-slots": "leave it out",
    "--samplers --dynatemp-range --mirostat": _NO_SAMPLER,
    "--mmap --no-mmap --mlock -lm --load-mode": "leave it out: each stage decides how to load",
    "-mm": "write --mmproj",
    "--mmproj-auto --mmproj-offload --no-mmproj-offload": "leave it out: the planner places it",
    "--lora --lora-scaled": "merge the adapter into the GGUF first",
}
ADVICE = {flag: advice for flags, advice in _ADVICE.items() for flag in flags.split()}


def refuse_llama_server_flags(arguments: Iterable[str], takes_value: Mapping[str, bool]) -> None:
    """Refuse llama-server's flags among `arguments`, in one error with advice on each.

    `takes_value` maps each of the command's own flags to whether a value follows it. A single
    unknown flag that has no advice is left to the parser, which suggests a spelling.
    """
    found = {name: ADVICE.get(name, _UNKNOWN) for name in _foreign_flags(arguments, takes_value)}
    if len(found) > 1 or found.keys() & ADVICE.keys():
        width = max(map(len, found))
        lines = "".join(f"\n  {name:{width}}  {advice}" for name, advice in found.items())
        raise InputError(f"Evener does not take these flags of llama-server's:{lines}")


def _foreign_flags(arguments: Iterable[str], takes_value: Mapping[str, bool]) -> Iterator[str]:
    """Yield the flags among the arguments that the command does not have.

    `takes_value` maps each of the command's own flags to whether a value follows it.
    """
    words = iter(arguments)
    for word in words:
        if word == "--":
            return
        if takes_value.get(word):
            next(words, None)  # it may be a key that starts with a dash
        elif (name := word.partition("=")[0]) not in takes_value and _FLAG.fullmatch(name):
            yield name
