"""What `AutoConfig` gives for a checkpoint."""

from typing import Any

from transformers.configuration_utils import PreTrainedConfig

from sidevocab import guards

_LABELS = "id2label", "label2id"


class CheckpointConfig(PreTrainedConfig):
    """Has a checkpoint's labels, and keeps what a script sets until the base's config is loaded."""

    model_type = guards.MODEL_TYPE

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **options: Any) -> Any:
        """Take `options` as attributes, unless the caller is to pass them on to the base."""
        config = cls(**{name: config_dict.get(name) for name in ("architectures", *_LABELS)})
        if options.pop("return_unused_kwargs", False):
            return config, options
        config.update(options)
        return config

    def changes(self) -> dict[str, Any]:
        """Return the attributes that aren't as in a blank config."""
        blank = vars(type(self)(architectures=self.architectures))
        return {name: value for name, value in vars(self).items() if value != blank.get(name)}
