"""A line becomes Snug's arguments. Each flag is mapped, named in a warning, or refused."""

import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from snugllm.compat.drafters import OPTION, speculative_config
from snugllm.compat.line import Flag, Line, value_of
from snugllm.compat.llama_cpp import PLACING_KEYS, SECTION, LlamaCpp
from snugllm.compat.settings import Setting, settings
from snugllm.compat.values import READERS, NoEffectError
from snugllm.spec.addresses import is_loopback
from snugllm.spec.errors import BadInputError, SnugError, as_bad_input
from snugllm.spec.options import DEFAULTS_FOR_SAMPLING, Options, flag
from snugllm.spec.server_options import KEY_VARIABLE, ServerOptions

if TYPE_CHECKING:
    from snugllm.checkpoint.source import ModelSource
    from snugllm.model.spec import ModelSpec

_OVERRIDDEN = "overridden by Snug's own arguments"
_DISPENSABLE = (OPTION, "download_dir")  # The answers are the same without these.
_ADDRESS = ("host", "port")
# Other engines let the first of each pair exceed the second, which then binds. The planner refuses that.
_BOUNDS = (("max_num_seqs", "max_num_batched_tokens"), ("max_model_len", "kv_cache_tokens"))
_NATIVE_METHODS = {"BF16", "FP8", "FP8_PERCHANNEL", "RAWINT4", "GPTQ_INT4", "MXFP4", "MXFP8", "NVFP4"}


class Translation:
    """`values` holds what the line adds to the arguments that were `given` to Snug itself."""

    def __init__(self, line: Line, given: Mapping[str, Any], *, serving: bool) -> None:
        self.values: dict[str, Any] = {}
        self.warnings = list(line.warnings)
        self._given = given
        self._serving = serving
        self._unused: dict[str, list[str]] = defaultdict(list)  # by reason
        self._launch = line.launch
        self._settings = settings(line)

        # Mapped flags go first, because what becomes of another may depend on the model.
        ordered = sorted(self._settings, key=lambda setting: not setting.rule.maps_to or bool(setting.rule.needless_if))
        refusals = []
        for setting in ordered:
            try:
                self._apply(setting)
            except NoEffectError as reason:
                self._unused[str(reason)].append(setting.name)
            except (OSError, ValueError) as reason:
                if setting.rule.maps_to in _DISPENSABLE:
                    self._unused[str(reason).rstrip(".")].append(setting.name)
                else:
                    origin = " from the line" if self._launch else ""
                    refusals.append(f"Cannot take {setting.name}{origin}: {reason}")
        if refusals:
            raise BadInputError("\n".join([*dict.fromkeys(refusals), *self.warnings]))
        self._add_llama_cpp()
        self._leave_container()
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
        if name in self._given or (rule.key in ("repository", "file") and "model" in self._given):
            raise NoEffectError(_OVERRIDDEN)
        if name in (*_ADDRESS, "api_key") and not self._serving:
            raise NoEffectError("only `snug serve` listens")
        if name == "api_key" and os.environ.get(KEY_VARIABLE) and not _is_typed_out(setting):
            raise NoEffectError(f"overridden by {KEY_VARIABLE}")
        if setting.is_default or (rule.refused and setting.negated):
            raise NoEffectError("Snug's default applies")
        if rule.refused and not (rule.unless and getattr(self, f"_{rule.unless}")(setting)):
            raise ValueError(rule.refused)
        if not name or (rule.needless_if and getattr(self, f"_{rule.needless_if}")(setting)):
            raise NoEffectError(rule.no_effect)
        has_several = len(setting.flags[-1].values) > 1
        value: Any = setting.values() if has_several else READERS[rule.read](setting.value())
        if self._launch and (name in ("model", "chat_template") or (name, rule.key) == (OPTION, "model")):
            value = self._launch.outer_path(value)
        if self._launch and name == "download_dir":
            value = self._launch.outer_folder(value)
        if rule.key:
            value = {rule.key: value}
        if self._launch and name == "override_generation_config":
            value = self._known_defaults(value)
        if name not in ("model", OPTION, SECTION, *_ADDRESS):
            ServerOptions.parse(**{name: value})  # Checked here, a bad value is reported under the line's name for it.
        if isinstance(value, dict):
            value = self.values.get(name, {}) | value
        self.values[name] = value

    def _known_defaults(self, defaults: dict[str, Any]) -> dict[str, Any]:
        """Snug's own option refuses a field that it lacks, and a launch goes on without it."""
        for name in defaults:
            if name not in DEFAULTS_FOR_SAMPLING:
                self._unused["Snug has no such default, so answers may differ unless a request sets it"].append(name)
        return {name: value for name, value in defaults.items() if name in DEFAULTS_FOR_SAMPLING}

    def _add_llama_cpp(self) -> None:
        if SECTION not in self.values:
            return
        asked = LlamaCpp(**self.values.pop(SECTION))
        if asked.repository:
            with self._hub_cache():
                self.values["model"] = asked.model_on_hub(self._argument("revision"))
        model = self._model()
        options = asked.context_options(self._argument("max_num_seqs"), model)
        if asked.gpu_layers == 0 and "gpu" not in self._given:
            options["device"] = "cpu"
        elif model and self._argument("device") != "cpu":
            options |= self._expert_options(asked, model)
        for name, value in options.items():
            if name in self._given:
                self._unused[_OVERRIDDEN].append(f"the line's {flag(name)}")
            else:
                self.values[name] = value

    def _expert_options(self, asked: LlamaCpp, model: "ModelSpec") -> dict[str, int]:
        """llama.cpp places whole layers, and Snug some experts of every layer. The share in RAM stays the same."""
        names = [each.name for each in self._settings if each.rule.key in PLACING_KEYS]
        if not names:
            return {}
        share = asked.share_in_ram(model)
        if not share or not model.moe:
            self._unused["they leave no experts in RAM, so the plan decides"] += names
            return {}
        gpu_experts = int(model.moe.experts * (1 - share) + 1e-9)
        if "gpu_experts" not in self._given:
            self.warnings.append(
                f"With {', '.join(names)}, llama.cpp keeps {share:.0%} of the experts in RAM, so --gpu-experts is "
                f"{gpu_experts}. Remove those flags to let the plan choose."
            )
        return {"gpu_experts": gpu_experts}

    def _leave_container(self) -> None:
        """Listen where the container's clients found it, and on no more addresses than they did."""
        if not self._launch or not self._serving:
            return
        container = self._launch.container
        if not container or container.shares_network:
            return
        published = container.published(self.values.get("port", self._launch.engine.port))
        if published and "port" not in self._given and (published.outer.text or published.outer.gap):
            with as_bad_input("Cannot take the container's published port", ValueError):
                self.values["port"] = READERS["port"](value_of(Flag("port", None, [published.outer])))
        if "host" not in self.values or is_loopback(self.values["host"]):
            return
        if not published:
            del self.values["host"]
            self.warnings.append("The container does not publish its port, so Snug keeps to loopback. --host opens it.")
        elif not published.is_on_every_address:
            with as_bad_input("Cannot take the container's published address", ValueError):
                self.values["host"] = value_of(Flag("host", None, [published.address]))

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

    def _hub_cache(self) -> AbstractContextManager[None]:
        from snugllm.checkpoint.downloads import downloading_to

        return downloading_to(self._argument("download_dir"))

    def _source(self) -> "ModelSource":
        from snugllm.checkpoint.source import find_model

        with self._hub_cache():
            return find_model(self._argument("model") or "", self._argument("revision"))

    def _model(self) -> "ModelSpec | None":
        """Return None if the model cannot be read. The command meets the same error next, and it is no flag's fault."""
        from snugllm.engine.startup.inspection import open_checkpoint

        try:
            options = Options.parse(hf_overrides=self._argument("hf_overrides"), load_format="dummy")
            with self._hub_cache():
                return open_checkpoint(self._source(), options).describe()
        except SnugError:
            return None

    # The tests that `unless` and `needless_if` name in the tables.

    def _is_in_launch(self, _: Setting) -> bool:
        return self._launch is not None

    def _has_model(self, _: Setting) -> bool:
        return bool(self._argument("model"))

    def _has_overrides(self, _: Setting) -> bool:
        return "hf_overrides" in self._given

    def _has_own_sampling(self, _: Setting) -> bool:
        return "override_generation_config" in self._given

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
        from snugllm.checkpoint.source import GgufSource

        asked = setting.value().lower()
        model = self._model()
        if model is None:
            return True
        if asked == "gguf":
            return isinstance(self._source(), GgufSource)
        return any(word in asked for each in model.quantisation.formats for word in each.methods)


def _is_typed_out(setting: Setting) -> bool:
    """Tell whether a setting is a flag, and not a variable, and whether its value is known."""
    return setting.name.startswith("-") and not any(word.gap for word in setting.flags[0].values)
