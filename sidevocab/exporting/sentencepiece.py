"""Having a SentencePiece tokenizer put its space before a whole text, and not after added tokens.

Its pre-tokenizer sees each stretch between added tokens alone, and so can't tell. The normaliser
sees a whole text, so in an export it takes that job over.
"""

from collections.abc import Collection
from dataclasses import dataclass

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.pre_tokenizers import Metaspace, WhitespaceSplit

from sidevocab.exporting.patterns import ANY_BRACKET, CLOSE, OPEN, literal

SPACE = "▁"


@dataclass(frozen=True)
class SentencePiece:
    """How a base marks spaces with "▁".

    Attributes:
        normalizer: Its normaliser, if it has one.
        steps: The steps of its pre-tokenizer.
    """

    normalizer: normalizers.Normalizer | None
    steps: list[pre_tokenizers.PreTokenizer]

    @classmethod
    def of(cls, base: Tokenizer) -> "SentencePiece | None":
        """Return None for a base that marks spaces in another way."""
        step = base.pre_tokenizer
        steps = list(step) if isinstance(step, pre_tokenizers.Sequence) else [step] * bool(step)
        found = cls(base.normalizer, steps)
        return found if found._metaspace or SPACE in found._normalized("a b") else None

    @property
    def prefixes_each_stretch(self) -> bool:
        """Whether text after any added token gets a space."""
        return self._scheme == "always" or self._normalized("a") != "a"

    def take_over(
        self, backend: Tokenizer, tokens: list[AddedToken], tags: Collection[str]
    ) -> tuple[list[normalizers.Normalizer], list[AddedToken]]:
        """Stop the pre-tokenizer of `backend` from adding spaces.

        Args:
            backend: A copy of the base.
            tokens: The tokens that are to be added to it.
            tags: The texts of those that aren't bracketed terms.

        Returns:
            The steps of a normaliser that adds the spaces, and the tokens to add. Those that no
            space may follow are found after normalising, so that they don't end a stretch.
        """
        backend.pre_tokenizer = self._pre_tokenizer()
        own = list(backend.get_added_tokens_decoder().values()) if self._scheme == "first" else []
        inner = set(filter(self._leaves_alone, [*tags, *(token.content for token in own)]))
        tokens = [
            AddedToken(**token.__getstate__() | {"normalized": True})
            if token.content in inner
            else token
            for token in own + tokens
        ]
        return self._spacing_steps(inner), tokens

    @staticmethod
    def unbracketing_steps() -> list[decoders.Decoder]:
        """Return steps that make a term a token like the base's, whose first space may be cut."""
        return [decoders.Replace(f"{OPEN} ", SPACE), decoders.Replace(Regex(f"{OPEN}|{CLOSE}"), "")]

    def _leaves_alone(self, token: str) -> bool:
        return not any(map(str.isspace, token)) and self._normalized(token).lstrip(SPACE) == token

    def _spacing_steps(self, tokens: Collection[str]) -> list[normalizers.Normalizer]:
        """Leave plain spaces just where the base would mark one. It puts none before `tokens`."""
        steps = [self.normalizer] if self.normalizer else []
        steps.append(normalizers.Replace(SPACE, " "))
        if any(isinstance(step, WhitespaceSplit) for step in self.steps):
            steps += [normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip(left=False)]
        any_token = "|".join([OPEN, *map(literal, sorted(tokens))])
        if self._scheme != "never":
            steps.append(normalizers.Replace(Regex(rf"\A(?! |\z|{any_token})"), " "))
        elif self.prefixes_each_stretch:
            steps.append(normalizers.Replace(Regex(rf"\A (?={any_token})"), ""))
        return [*steps, normalizers.Replace(Regex(ANY_BRACKET), "")]

    def _pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        splits = bool(self._metaspace and self._metaspace.split)
        marking = Metaspace(prepend_scheme="never", split=splits)
        steps = [step for step in self.steps if not isinstance(step, WhitespaceSplit)]
        if not self._metaspace:
            return pre_tokenizers.Sequence([marking, *steps])
        return pre_tokenizers.Sequence([marking if isinstance(s, Metaspace) else s for s in steps])

    @property
    def _metaspace(self) -> Metaspace | None:
        return next((step for step in self.steps if isinstance(step, Metaspace)), None)

    @property
    def _scheme(self) -> str:
        return str(self._metaspace.prepend_scheme) if self._metaspace else "never"

    def _normalized(self, text: str) -> str:
        return str(self.normalizer.normalize_str(text)) if self.normalizer else text
