"""The command line. Heavy packages are imported only once the arguments are known to be good."""

import argparse
import logging
import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path

from ovwsod_jax import allocator, hosts
from ovwsod_jax.errors import UserError
from ovwsod_jax.files import as_path

_COMMANDS = {
    "train": "prepare what is missing, train or resume, and evaluate (the default)",
    "prepare": "make only the derived data: features, proposals, clusters, concepts, embeddings",
    "eval": "evaluate the latest checkpoint",
    "predict": "find objects in new images",
    "export": "write the detector as one ONNX file, checked against JAX",
    "bundle": "write the weights and the config alone, to share",
    "import": "convert one of the authors' checkpoints into a work directory",
    "check": "before a launch: lower the training step, and print its shapes, FLOPs and memory",
}
_USING = ("predict", "export", "bundle")
_OVERRIDE, _LATER = "--config.", "--then."
_EPILOG = "Set any field of the config with --config.a.b=value."


def main(argv: Sequence[str] | None = None) -> int:
    log = logging.getLogger("ovwsod_jax")
    if not log.handlers:
        allocator.keep_freed_memory()
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)
        log.propagate = False
        warnings.filterwarnings("ignore", module="PIL")  # Of large images and odd metadata.
        # Orbax logs a traceback for each of its threads before it raises the error itself.
        logging.getLogger("absl").addFilter(lambda record: not record.exc_info)
    try:
        rest, overrides = split_overrides(sys.argv[1:] if argv is None else argv)
        if rest and rest[0].startswith("-") and rest[0] not in ("-h", "--help"):
            rest.insert(0, "train")
        rest, later = split_overrides(rest, _LATER)
        args = _parser().parse_args(rest, argparse.Namespace(then=None, later=later))
        if later and not args.then:
            raise UserError(f"{_LATER}{next(iter(later))} needs a second stage: pass --then=CONFIG")
        (_use if args.command in _USING else _run)(args, overrides)
    except (UserError, OSError) as error:
        return _fail(f"error: {error}", 1)
    except KeyboardInterrupt:
        return _fail("interrupted; the same command continues from here", 130)
    except Exception:
        if hosts.joined():
            _fail(traceback.format_exc(), 1)
        raise
    return 0


def _fail(message: str, status: int) -> int:
    print(message, file=sys.stderr)
    if hosts.joined():
        hosts.abandon(status)
    return status


def split_overrides(
    argv: Sequence[str], prefix: str = _OVERRIDE
) -> tuple[list[str], dict[str, str]]:
    rest, overrides, words = [], {}, iter(argv)
    for word in words:
        if not word.startswith(prefix):
            rest.append(word)
            continue
        name, equals, value = word.removeprefix(prefix).partition("=")
        overrides[name] = value if equals else next(words, "--")
        if not equals and overrides[name].startswith("--"):
            raise UserError(f"{word} needs a value, as in {word}=VALUE")
    return rest, overrides


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ovwsod",
        description="Object detectors from photographs with tags or captions.",
        epilog=_EPILOG,
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, text in _COMMANDS.items():
        command = commands.add_parser(name, help=text, description=text, epilog=_EPILOG)
        add = command.add_argument
        if name not in ("eval", *_USING):
            add(
                "--config",
                required=True,
                help="a file or a shipped name, with an optional :variant",
            )
        if name in ("prepare", "check"):
            add("--workdir", help=argparse.SUPPRESS)  # So that a train command line can be reused.
        elif name in _USING:
            kinds = "a work directory, a bundle" + (", or an .onnx file" * (name == "predict"))
            add("--workdir", "--model", required=True, help=kinds)
        else:
            add("--workdir", required=True, type=as_path, help="the folder of one run")
        platforms = ("cpu", "gpu", "tpu")
        if name == "import":
            add("--checkpoint", required=True, type=Path, help="a .pth or .pkl file")
            add("--classes", type=Path, help="its class names: a COCO or LVIS file, or one a line")
        elif name == "check":
            add("--platform", choices=platforms, help="what to lower for (gpu and tpu)")
            add("--devices", type=int, default=1, help="how many devices the run will have (1)")
            add("--memory", type=float, metavar="GB", help="that of one device (16)", default=16)
        elif name not in ("export", "bundle"):
            add("--platform", choices=platforms, help="fail unless this is available")
        if name in ("train", "prepare", "check"):
            add("--scale", type=int, default=1, metavar="K", help="take a batch K times as large")
        if name == "train":
            second = "a second stage on the first one's boxes; set its fields with --then.a.b=value"
            add("--then", metavar="CONFIG", help=second)
            add("--profile", type=_steps, default=range(0), metavar="A:B", help="trace these steps")
        if name in ("train", "prepare", "eval"):
            add = command.add_argument_group("several hosts").add_argument
            add("--distributed", action="store_true", help="join the other processes of a cluster")
            add("--coordinator", metavar="HOST:PORT", help="that of process 0, if JAX cannot tell")
            add("--processes", type=int, metavar="N", help="with --coordinator, how many there are")
            add("--process", type=int, metavar="I", help="with --coordinator, this one, from 0")
        if name == "predict":
            add("--out", required=True, type=Path, help="the folder for the results")
            add(
                "--threshold",
                type=float,
                default=0.3,
                help="the lowest score drawn or labelled (0.3)",
            )
            add(
                "--format",
                action="append",
                choices=("coco", "yolo"),
                default=[],
                help="also write labels so; it can be given twice",
            )
            add("images", nargs="+", type=Path, metavar="IMAGE_OR_DIR")
        elif name == "export":
            add("--out", required=True, type=as_path, help="the .onnx file")
            add("--precision", choices=("float32", "float16", "int8"), default="float32")
            add("--open-vocabulary", action="store_true", help="take text vectors as an input")
            add("images", nargs="*", type=Path, metavar="IMAGE", help="more images to check on")
        elif name == "bundle":
            add("--out", required=True, type=as_path, help="a new folder")
        if name in ("predict", "export"):
            add("--vocabulary", help='for CoDet, the names to detect, as in "cat, teddy bear"')
    return parser


def _steps(text: str) -> range:
    found = re.fullmatch(r"(\d+):(\d+)", text)
    if not (found and 1 <= int(found[1]) <= int(found[2])):
        raise UserError(f"--profile needs a first and a last step, as in 20:25, not {text!r}")
    return range(int(found[1]), int(found[2]) + 1)


def _join(args: argparse.Namespace) -> None:
    place = args.coordinator, args.processes, args.process
    if place.count(None) < 3:
        if None in place or not args.distributed:
            raise UserError("--distributed, --coordinator, --processes and --process go together")
        if not (re.fullmatch(r".+:\d+", args.coordinator) and 0 <= args.process < args.processes):
            raise UserError("--coordinator needs HOST:PORT, and --process counts from 0")
    if args.distributed:
        hosts.join(*place)


def _run(args: argparse.Namespace, overrides: dict[str, str]) -> None:
    from ovwsod_jax import settings

    config = settings.load(args.config, overrides) if "config" in args else None
    student = settings.load_student(args.then, args.later, config) if config and args.then else None
    if "scale" in args and args.scale != 1:
        for each in filter(None, (config, student)):
            settings.scale(each, args.scale)
    if "distributed" in args:
        _join(args)

    from ovwsod_jax import checking, commands, importing

    if config is None:
        commands.evaluate(args.workdir, overrides, args.platform)
    elif args.command == "import":
        importing.run(config, args.checkpoint, args.workdir, args.classes)
    elif args.command == "check":
        checking.run(config, args.devices, args.platform, args.memory)
    elif args.command == "prepare":
        commands.prepare(config, args.platform)
    else:
        commands.train(config, args.workdir, args.platform, args.profile, student)


def _use(args: argparse.Namespace, overrides: dict[str, str]) -> None:
    """The commands that take a trained model."""
    from ovwsod_jax.detector import Detector, names_in

    names = None if getattr(args, "vocabulary", None) is None else names_in(args.vocabulary)
    if args.command == "predict":
        from ovwsod_jax import predicting

        detector = Detector.load(args.workdir, overrides, args.platform)
        predicting.run(detector, args.images, args.out, args.threshold, names, args.format)
        return

    from ovwsod_jax import trained

    model = trained.load(args.workdir, overrides)
    if args.command == "bundle":
        trained.write_bundle(model, args.out)
        print(f"{args.out} holds the detector, with {len(model.run.classes)} classes")
    else:
        from ovwsod_jax.exporting import command

        command.run(model, args.out, args.precision, names, args.open_vocabulary, args.images)
