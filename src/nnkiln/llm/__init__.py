"""The front door for language models: from a bundle to text. Private, but for what `nnkiln` re-exports."""

from nnkiln.llm.model import LanguageModel

__all__ = ["LanguageModel"]
