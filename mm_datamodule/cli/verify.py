"""`verify`: checks on the user's own model and data that packing changes no sample's logits."""

from collections.abc import Sequence

from mm_datamodule.cli.arguments import CommandParser
from mm_datamodule.errors import ConfigError


def run(arguments: Sequence[str]) -> int:
    description = (
        "Run some packs and their samples alone through your model, on a GPU if there is one. Fails on a leak."
    )
    parser = CommandParser("verify", description)
    parser.add_argument("--packs", type=int, default=4, metavar="N", help="how many to run (default: 4)")
    options, settings = parser.read(arguments)

    import torch

    from mm_datamodule.cli.config import Config
    from mm_datamodule.datamodule import imagined_run
    from mm_datamodule.inspection.display import print_result
    from mm_datamodule.inspection.packs_to_verify import choose_packs
    from mm_datamodule.inspection.verification import compare_with_alone
    from mm_datamodule.model.pretrained import load_for_training
    from mm_datamodule.model.vocabulary import embedding_rows, grow_embeddings
    from mm_datamodule.run.model_limits import check_token_ids, rows_for_added_tokens

    config = Config(options, settings)
    run = imagined_run(config.data())
    if config.weights is None:
        raise ConfigError(
            "There is no model to verify. Set model.model_name_or_path, or for a model of your own call "
            "mm_datamodule.verify_packing(data, model)."
        )
    packs = choose_packs(train := run.open("train"), options.packs)  # first, since the weights may take minutes
    model = load_for_training(config.weights, config.model.model_kwargs or {}, [], config.model.lora, recompute=False)
    model = grow_embeddings(model, rows_for_added_tokens([train], model.config, embedding_rows(model)))
    check_token_ids(train, model.config, embedding_rows(model))
    on_gpu = torch.cuda.is_available() and config.trainer.accelerator != "cpu"
    # On a GPU the precision chooses the attention kernel, so the run's must be tested. On a CPU it only hides leaks.
    precision = str(config.trainer.precision) if on_gpu else "32"
    half = torch.bfloat16 if precision.startswith("bf16") else torch.float16 if precision.startswith("16") else None
    mixed = half is not None and not precision.endswith("-true")
    device = "cuda" if on_gpu else "cpu"
    try:
        with torch.autocast(device, half, enabled=mixed):
            result = compare_with_alone(run.configured, model.to(device, None if mixed else half), packs)
    except torch.OutOfMemoryError as error:
        raise ConfigError(
            "The model and a pack's logits do not fit on one GPU. Lower --data.max_length, or give "
            "--model.model_kwargs.dtype bfloat16 or --trainer.accelerator cpu."
        ) from error
    print_result(result)
    return 0 if result.passed else 1
