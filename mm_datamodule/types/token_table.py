"""Which token ids a model can take."""

from collections.abc import Callable, Container
from typing import NamedTuple

from mm_datamodule.errors import DataError


class TokenTable(NamedTuple):
    rows: int  # of the model's embedding table
    tokenizer_size: int
    slots: Container[int]  # the ids of media slots, which some models keep past the table

    def check(self, token: int, holder: Callable[[], str]) -> None:
        """Refuse an id that the model has no embedding for. `holder` names what has it."""
        if token < self.rows or token in self.slots:
            return
        if token < self.tokenizer_size:
            remedy = f"Call model.resize_token_embeddings({self.tokenizer_size}), or use FineTuner, which does."
        else:
            remedy = "The tokenizer has no such token either. Tokenise the rows for this model, or add the tokens."
        raise DataError(
            f"{holder()} has the token id {token}, and the model's embedding table has {self.rows} rows. {remedy}"
        )
