"""CUDA and HIP modules leave out some sizes of attention heads, which shortens their build."""

from evener.errors import InputError

# No published model of Evener's families has these, nor has its vision encoder.
OMITTED_HEAD_SIZES = (40, 80, 96, 112, 192, 320)
ALL_HEAD_SIZES_VARIABLE = "EVENER_ALL_HEAD_SIZES"


def refuse_omitted_head(operation: str, head_size: int) -> None:
    """Raise if a card lacks this operation only because its module was built without it."""
    if operation == "FLASH_ATTN_EXT" and head_size in OMITTED_HEAD_SIZES:
        raise InputError(
            f"This model has attention heads of {head_size}, which this card's module was built "
            "without. Delete the module's folder, which `evener setup` names, and run "
            f"`{ALL_HEAD_SIZES_VARIABLE}=1 evener setup`."
        )
