"""A launch line becomes Snug's arguments. Each flag is mapped, named in a warning, or refused."""

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from snugllm.cli.foreign.drafters import OPTION, speculative_config
from snugllm.cli.foreign.line import read_line
from snugllm.cli.foreign.settings import Setting, settings
from snugllm.cli.foreign.values import READERS, NoEffectError
from snugllm.spec.addresses import is_loopback
from snugllm.spec.errors import BadInputError, SnugError
from snugllm.spec.options import Options, flag
from snugllm.spec.server_options import KEY_VARIABLE, ServerOptions

_ADDRESS = ("host", "port")
# Other engines let the first of each pair exceed the second, which then binds. The planner refuses that.
_BOUNDS = (("max_num_seqs", "max_num_batched_tokens"), ("max_model_len", "kv_cache_tokens"))
_NATIVE_METHODS = {"BF16", "FP8", "FP8_PERCHANNEL", "RAWINT4", "GPTQ_INT4", "MXFP4", "MXFP8", "NVFP4"}


class Translation:
    """`values` holds what the line adds to the arguments that were `given` to Snug itself."""

    def __init__(self, text: str, given: Mapping[str, Any], *, serving: bool) -> None:
        self.values: dict[str, Any] = {}
        self.warnings: list[str] = []
        self._given = given
        self._serving = serving
        self._unused: dict[str, list[str]] = defaultdict(list)  # by reason

        self._settings = settings(read_line(text))
        # Mapped flags go first, because what becomes of another may depend on the model.
        ordered = sorted(self._settings, key=lambda setting: not setting.rule.maps_to or bool(setting.rule.needless_if))
        refusals = []
        for setting in ordered:
            try:
                self._apply(setting)
            except NoEffectError as reason:
                self._unused[str(reason)].append(setting.name)
            except (OSError, ValueError) as reason:
                if setting.rule.maps_to == OPTION:  # The answers are the same without a drafter.
                    self._unused[str(reason).rstrip(".")].append(setting.name)
                else:
                    refusals.append(f"Cannot take {setting.name} from the line: {reason}")
        if refusals:
            raise BadInputError("\n".join(refusals))
        self._reconcile()
        self._choose_drafter()
        if "host" in self.values and not is_loopback(self.values["host"]) and not self._has_key():
            self.warnings.append(
                f"The line's host, {self.values['host']}, may let other machines in, and Snug asks them for no key. "
                "--host 127.0.0.1 or --api-key keeps them out."
            )
        for cause, names in self._unused.items():
            self.warnings.append(f"Not used: {', '.join(dict.fromkeys(names))} ({cause}).")

    def _apply(self, setting: Setting) -> None:
        rule = setting.rule
        name = setting.rule.maps_to
        if name in self._given:
            raise NoEffectError("overridden by Snug's own arguments")
        if name in (*_ADDRESS, "api_key") and not self._serving:
            raise NoEffectError("only `snug serve` listens")
        is_default = rule.defaults and setting.written and setting.value().lower() in rule.defaults
        if is_default or (rule.refused and setting.negated):
            raise NoEffectError("Snug's default applies")
        if rule.refused and not (rule.unless and getattr(self, f"_{rule.unless}")(setting)):
            raise ValueError(rule.refused)
        if not name or (rule.needless_if and getattr(self, f"_{rule.needless_if}")(setting)):
            raise NoEffectError(rule.no_effect)
        value = READERS[rule.read](setting.value())
        if rule.key:
            value = {rule.key: value}
        if name not in ("model", OPTION, *_ADDRESS):
            ServerOptions.parse(**{name: value})  # Checked here, a bad value is reported under the line's name for it.
        if isinstance(value, dict):
            value = self.values.get(name, {}) | value
        self.values[name] = value

    def _reconcile(self) -> None:
        for lesser, greater in _BOUNDS:
            low = self._argument(lesser)
            high = self._argument(greater)
            if low and high and low > high and {lesser, greater} & self.values.keys():
                moved = lesser if lesser in self.values else greater
                before = self.values[moved]
                self.values[moved] = high if moved == lesser else low
                self.warnings.append(
                    f"{flag(moved)} is {self.values[moved]}, not the line's {before}, "
                    f"since {flag(lesser)} cannot exceed {flag(greater)}."
                )

    def _choose_drafter(self) -> None:
        """Several flags describe one drafter, so it is checked once all have been read."""
        if OPTION not in self.values:
            return
        try:
            self.values[OPTION], ignored = speculative_config(self.values.pop(OPTION))
        except NoEffectError as reason:
            self._unused[str(reason)] += [each.name for each in self._settings if each.rule.maps_to == OPTION]
            return
        if ignored:
            self._unused["Snug's drafters have no such setting"] += ignored

    def _argument(self, name: str) -> Any:
        return self._given.get(name, self.values.get(name))

    def _has_key(self) -> bool:
        return bool(self._argument("api_key") or os.environ.get(KEY_VARIABLE))

    # The tests that `unless` and `needless_if` name in flags.toml.

    def _not_serving(self, _: Setting) -> bool:
        return not self._serving

    def _needs_no_key(self, _: Setting) -> bool:
        return not self._serving or self._has_key()

    def _is_model(self, setting: Setting) -> bool:
        models = [each.written for each in self._settings if each.rule.maps_to == "model"]
        models.append(self._given.get("model", ""))
        return any(PurePosixPath(setting.written) == PurePosixPath(model) for model in models if model)

    def _is_revision(self, setting: Setting) -> bool:
        return setting.value() == (self._argument("revision") or "main")

    def _experts_are_native(self, setting: Setting) -> bool:
        return setting.value().upper() in _NATIVE_METHODS

    def _is_model_or_native(self, setting: Setting) -> bool:
        """Without --kt-method, KTransformers takes the path for converted experts."""
        methods = [each.written.upper() for each in self._settings if each.rule.unless == "experts_are_native"]
        return self._is_model(setting) or bool(_NATIVE_METHODS.intersection(methods))

    def _checkpoint_has_format(self, setting: Setting) -> bool:
        from snugllm.checkpoint.source import GgufSource, find_model
        from snugllm.engine.startup.inspection import open_checkpoint

        asked = setting.value().lower()
        try:
            options = Options.parse(hf_overrides=self._argument("hf_overrides"), load_format="dummy")
            source = find_model(self._argument("model") or "", self._argument("revision"))
            model = open_checkpoint(source, options).describe()
        except SnugError:  # The command meets the same error next, and it is no fault of this flag.
            return True
        if asked == "gguf":
            return isinstance(source, GgufSource)
        return any(word in asked for each in model.quantisation.formats for word in each.methods)
