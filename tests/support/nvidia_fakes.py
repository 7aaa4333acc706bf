"""Stand-ins for trtexec and gst-launch-1.0, run as programs with the arguments FOLDER TOOL ARGUMENT...

They act out FOLDER/scenario.json, refuse what the real tools refuse, and note each call in FOLDER/calls.jsonl.
An engine is a JSON file. Nothing takes time: rates come from engine_systems.py.
"""

import json
import os
import re
import signal
import site
import sys
import time
from pathlib import Path

import engine_systems as systems

FOLDER, TOOL, ARGUMENTS = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
SCENARIO = json.loads((FOLDER / "scenario.json").read_text())
SYSTEM = SCENARIO["system"]
MAJOR, MINOR, PATCH = map(int, SCENARIO["tensorrt"].split("."))
BANNER = f"TensorRT.trtexec [TensorRT v{MAJOR}{MINOR:0{1 if MAJOR < 10 else 2}}{PATCH:02}]"
BANNER += " [b31]" * ((MAJOR, MINOR) >= (10, 4)) + " # trtexec"

FLAGS = {"help", "skipInference", "noDataTransfers", "allowGPUFallback", "stronglyTyped"}
FLAGS |= {"fp16", "int8", "best"} if MAJOR < 11 else set()
FLAGS |= {"dumpOptimizationProfile"} if MAJOR >= 10 else set()
FLAGS |= {"noCudaGraph"} if MAJOR >= 11 else set()
OPTIONS = set("onnx minShapes optShapes maxShapes saveEngine timingCacheFile loadEngine shapes".split())
OPTIONS |= set("warmUp duration iterations loadInputs exportOutput staticPlugins useDLACore".split())
OPTIONS |= {"calib"} if MAJOR < 11 else set()


def replay(name, code=None):
    for line in (systems.GOLDENS / "logs" / f"{name}.txt").read_text().splitlines():
        print(line, file=sys.stderr if re.search(r"\[[EW]\]|^ERROR|^WARNING| nvinfer ", line) else sys.stdout)
    if code is not None:
        sys.exit(code)


def hang():
    """Like a wrapper script, it has a child of its own."""
    if child := os.fork():
        (FOLDER / "pids.tmp").write_text(f"{os.getpid()} {child}")
        (FOLDER / "pids.tmp").rename(FOLDER / "pids")
    time.sleep(300)


def info(text):
    print(f"[01/02/2026-03:04:05] [I] {text}")


def fail(*errors, closing="FAILED"):
    for error in errors:
        print(f"[01/02/2026-03:04:05] [E] {error}", file=sys.stderr)
    print(f"&&&& {closing} {BANNER}" if closing else "")
    sys.exit(0 if closing == "PASSED" else 1)


def read_engine(path):
    try:
        return json.loads(Path(path).read_text())
    except (OSError, ValueError):
        return None


def split_shape(text):
    """Of the first input."""
    name, _, dims = text.partition(",")[0].rpartition(":")
    return name, [int(n) for n in dims.split("x")]


def trtexec():
    print(f"&&&& RUNNING {BANNER}")
    given = {}
    for argument in ARGUMENTS:
        key, equals, given[key] = argument.removeprefix("--").partition("=")
        if not argument.startswith("--") or key not in (OPTIONS if equals else FLAGS) or ARGUMENTS.count(argument) > 1:
            fail(f"Unknown option: {argument}", closing="" if (MAJOR, MINOR) >= (11, 1) else "FAILED")
    if "help" in given:
        return print(*(f"  --{name}" for name in sorted(FLAGS | OPTIONS)), sep="\n")
    if "noDataTransfers" in given and MAJOR >= 11:
        print("[W] --noDataTransfers is the default", file=sys.stderr)
    if not os.path.exists(given.get("staticPlugins", "/")):
        fail("Unable to open library")
    info(f"Selected Device: {SCENARIO['gpu']}")
    info("Compute Capability: 7.5")
    (build if "onnx" in given else load)(given)
    print(f"&&&& PASSED {BANNER}")


def build(given):
    Path(given["saveEngine"]).touch()
    if "minShapes" not in given:  # a static model, whose shape the scenario gives
        given["minShapes"] = given["maxShapes"] = SCENARIO["static"]
    elif SCENARIO.get("static"):
        replay("trtexec-10.3-static-onnx", 1)
    if SCENARIO.get("plugin") and "staticPlugins" not in given:
        fail("Plugin not found, are the plugin name, version, and namespace correct?")
    (name, smallest), (_, largest) = split_shape(given["minShapes"]), split_shape(given["maxShapes"])
    if not Path(given["onnx"]).exists():
        fail("Failed to parse onnx file")
    if largest[0] > SCENARIO.get("build_limit", 1024):
        fail("Error[2]: OutOfMemory (Requested size was 17179869184 bytes.)", "Engine could not be created")
    match SCENARIO.get("build"):
        case "static-onnx":
            replay("trtexec-10.3-static-onnx", 1)
        case "passed-with-error":
            fail("Saving engine to file failed.", closing="PASSED")
        case "skips-a-kernel":
            cause = "Error[2]: [virtualMemoryBuffer.cpp::resizePhysical::145] Error Code 2: OutOfMemory"
            print(f"[01/02/2026-03:04:05] [E] {cause}", file=sys.stderr)
        case "replaces-the-model":
            Path(given["onnx"]).write_bytes(Path(SCENARIO["other_model"]).read_bytes())
        case "abort":
            print("Cuda failure: out of memory", file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        case "hang":
            hang()
    with Path(given["timingCacheFile"]).open("a") as cache:
        cache.write(f"{largest[0]}\n")
    engine = {"input": name, "min": smallest[0], "max": largest[0], "dims": largest[1:], "onnx": given["onnx"]}
    Path(given["saveEngine"]).write_text(json.dumps(engine | {key: SCENARIO[key] for key in ("tensorrt", "gpu")}))


def load(given):
    engine = read_engine(given["loadEngine"])
    if not engine or engine["tensorrt"] != SCENARIO["tensorrt"]:
        replay("trtexec-10.0-foreign-engine", 1)
    if engine["gpu"] != SCENARIO["gpu"]:
        replay("trtexec-other-gpu", 1)
    low, high, rest = engine["min"], engine["max"], "x".join(map(str, engine["dims"]))
    if "dumpOptimizationProfile" in given and not SCENARIO.get("terse"):
        info(f"Model input {engine['input']} (profile 0): min={low}x{rest}, opt={high}x{rest}, max={high}x{rest}")
    name, (batch, *dims) = split_shape(given["shapes"])
    if name != engine["input"]:
        fail(f'Cannot find input tensor with name "{name}" in the engine bindings!', "Inference set up failed")
    if dims != engine["dims"]:
        replay("trtexec-8.6-bad-shape", 1)
    if not low <= batch <= high:
        rest = rest.replace("x", ",")
        old = f"exceed min ~ max range at index 0, maximum dimension in profile is {high}, minimum is {low}"
        new = f"Valid range for profile 0: [{low},{rest}]..[{high},{rest}]."
        fail(*[old if MAJOR < 10 else new] * (not SCENARIO.get("terse")), "Inference set up failed")
    if SCENARIO.get("load") == "retries-an-allocation":
        print("[01/02/2026-03:04:05] [E] Error[1]: Error Code 1: Cuda Runtime (out of memory)", file=sys.stderr)
    if "exportOutput" in given:
        export_outputs(given, engine)
    info(
        "[TRT] [MemUsageChange] TensorRT-managed allocation in IExecutionContext creation: "
        f"CPU +0, GPU +{4 * high}, now: CPU 0, GPU {30 + 4 * high} (MiB)"
    )
    info("=== Performance summary ===")
    info(f"Throughput: {systems.qps(SYSTEM, batch):g} qps")
    ms = systems.engine_ms(SYSTEM, batch)
    info(f"Latency: min = {ms:g} ms, median = {ms:g} ms, percentile(99%) = {1.1 * ms:g} ms")
    print("[01/02/2026-03:04:05] [W] * GPU compute time is unstable.", file=sys.stderr)


def export_outputs(given, engine):
    site.main()
    import numpy as np
    import onnxruntime

    files = dict(entry.rsplit(":", 1) for entry in given["loadInputs"].split(","))
    shapes = dict(map(split_shape, given["shapes"].split(",")))
    session, inputs = onnxruntime.InferenceSession(engine["onnx"]), {}
    for each in session.get_inputs():
        kind = np.int64 if each.type == "tensor(int64)" else np.float32
        stored = np.int32 if kind is np.int64 and MAJOR < 10 else kind
        inputs[each.name] = np.fromfile(files[each.name], stored).reshape(shapes[each.name]).astype(kind)
    values = session.run(None, inputs)
    tensors = []
    for output, value in zip(session.get_outputs(), values, strict=True):
        spoilt = {"nan": value * np.nan, "first-row": value[:1].repeat(len(value), 0)}
        value = spoilt.get(SCENARIO.get("outputs"), value.astype(np.float16))
        numbers = ", ".join(f"{number:g}".replace("nan", "-nan") for number in value.ravel().tolist())
        dimensions = "x".join(map(str, value.shape))
        fields = [f'"name" : "{output.name}"', f'"dimensions" : "{dimensions}"', f'"values" : [ {numbers} ]']
        tensors.append("{ " + "\n  , ".join(fields) + "\n  }\n")
    Path(given["exportOutput"]).write_text(f"[\n  {', '.join(reversed(tensors))}]\n")


def erroneous(cause):
    print(f"WARNING: erroneous pipeline: {cause}", file=sys.stderr)
    sys.exit(1)


def parse_pipeline(tokens):
    new_muxer = os.environ.get("USE_NEW_NVSTREAMMUX") == "yes"
    known = {name: [] for name in "qtdemux matroskademux h264parse h265parse nvv4l2decoder queue".split()} | {
        "filesrc": ["location"],
        "nvstreammux": [
            "name",
            "batch-size",
            "batched-push-timeout",
            *(["config-file-path"] if new_muxer else ["width", "height"]),
        ],
        "nvinfer": ["config-file-path"],
        "fakesink": ["name", "sync", "silent"],
    }
    elements = []
    for token in tokens:
        if found := re.fullmatch(r'([\w-]+)=(?:"((?:[^"\\]|\\.)*)"|([^\s"!]+))', token):
            if found[1] not in known[elements[-1][0]]:
                erroneous(f'no property "{found[1]}" in element "{elements[-1][0]}"')
            elements[-1][1][found[1]] = found[3] or re.sub(r"\\(.)", r"\1", found[2])
        elif token in known:
            elements.append((token, {}))
        elif not re.fullmatch(r"!|mux\.sink_\d+", token):
            erroneous("syntax error")
    if new_muxer:
        config = read_config(dict(elements)["nvstreammux"].get("config-file-path", os.devnull))
        if int(config.get("overall-min-fps-n", 5)) >= int(config.get("overall-min-fps-d", 1)):
            sys.exit("ERROR: the real muxer would say nothing, and push partial batches")
    return elements


def read_config(path):
    text = Path(path).read_text(errors="replace")
    if path.endswith((".yml", ".yaml")):
        site.main()
        import yaml

        return yaml.load(text, yaml.BaseLoader)["property"]
    group = text.partition("[property]")[2].partition("\n[")[0]
    return {key: value.replace("\\\\", "\\") for key, value in re.findall(r"(?m)^ *([\w-]+) *= *(.*)", group)}


def gst_launch():
    if ARGUMENTS == ["--version"]:
        return print("gst-launch-1.0 version 1.22.0\nGStreamer 1.22.0")
    flags = [argument for argument in ARGUMENTS if argument.startswith("-")]
    if set(flags) - {"-e", "-f", "-v"}:
        sys.exit(f"Error initializing: Unknown option among {flags}")
    elements = parse_pipeline(ARGUMENTS[len(flags) :])
    by_name, sources = dict(elements), [values["location"] for name, values in elements if name == "filesrc"]
    streams = len(sources)
    fault = SCENARIO.get("fault") if streams > SCENARIO.get("fault_above", 0) else None
    if fault == "no-plugin":
        replay("gst-1.22-no-element", 1)
    if not all(map(os.path.exists, sources)):
        replay("gst-1.22-missing-file", 255)
    if not all(name in by_name for name in SCENARIO.get("source", ["qtdemux", "h264parse"])):
        replay("gst-1.22-wrong-codec", 1)

    if "nvinfer" not in by_name:
        if not (total := SCENARIO.get("decoding", 5000)):
            replay("gst-1.22-error-midway", 1)
        return finish(by_name, flags, SCENARIO["frames"], total / streams)

    config = read_config(by_name["nvinfer"]["config-file-path"])
    engine, batch = read_engine(config["model-engine-file"]), int(config["batch-size"])
    if streams != int(by_name["nvstreammux"]["batch-size"]) or (batch != streams and not SCENARIO.get("static")):
        sys.exit("ERROR: the sources and the two batch sizes disagree")
    if fault == "bad-config":
        print("Failed to parse group property", file=sys.stderr)
        print("ERROR: from element /GstNvInfer:nvinfer0: Configuration file parsing failed", file=sys.stderr)
        sys.exit(255)
    if config.get("gpu-id", "0") != "0":
        sys.exit("ERROR: from element /GstNvInfer:nvinfer0: Input surface gpu-id doesnt match with configured gpu-id")
    if fault == "no-start" or not os.path.exists(config.get("custom-lib-path", "/")):
        print("ERROR: from element /GstPipeline:pipeline0/GstNvInfer:nvinfer0: Failed to create", file=sys.stderr)
        sys.exit(255)
    if engine and (cause := misfit(engine, config)):
        sys.exit(f"ERROR: from element /GstNvInfer:nvinfer0: {cause}")
    if fault == "stale-name":
        print("ERROR: [TRT]: 3: Cannot find binding of given name: output_bbox", file=sys.stderr)
    if fault == "rebuilt" or not engine or batch > engine["max"]:
        rebuilds = fault == "rebuilt" or "onnx-file" in config
        replay("nvinfer-6.1-rebuilt" if rebuilds else "nvinfer-batch-too-large", None if rebuilds else 255)
    else:
        replay("nvinfer-6.1-loaded")

    fps = systems.fps(SYSTEM, batch) / -(-streams // batch)  # nvinfer splits and pads the muxer's batch
    fps *= SCENARIO.get("static_speed", 1) if engine["min"] > 1 else 1
    if engine["max"] > 32:
        fps *= SCENARIO.get("wide_speed", 1)
    if not fps:
        replay("gst-1.22-error-midway", 1)
    if fault == "hang" or (fault == "segfault" and "-f" not in flags):
        hang()
    if fault == "segfault":
        os.kill(os.getpid(), signal.SIGSEGV)
    if fault == "bad-parser":
        print("0:00:01.1 12 0x5 ERROR  nvinfer gstnvinfer.cpp:632: [UID = 1]: Failed to parse bboxes", file=sys.stderr)
    if fault == "interrupt":
        print("Interrupt: Stopping pipeline ...")
    finish(by_name, flags, SCENARIO["frames"] // (2 if fault == "short" else 1), fps)


def misfit(engine, config):
    """Why nvinfer would not start with this engine and config."""
    channels, height, width = map(int, config["infer-dims"].split(";")) if "infer-dims" in config else engine["dims"]
    channels_last = config.get("network-input-order") == "1"
    if engine["dims"] != ([height, width, channels] if channels_last else [channels, height, width]):
        return "backend can not support dims"
    if channels != (1 if config.get("model-color-format") == "2" else 3):
        return "the input format does not fit the network's channels"
    if SCENARIO.get("plugin") and "custom-lib-path" not in config:
        return "deserialize engine from file failed"
    return None


def finish(by_name, flags, frames, fps):
    if "-v" in flags and by_name["fakesink"].get("silent") == "false":
        print("/GstPipeline:pipeline0/GstFakeSink:out: last-message = chain   ******* (out:sink)\n" * frames, end="")
    minutes, seconds = divmod(frames / fps, 60)
    print(f'Got EOS from element "pipeline0".\nExecution ended after 0:{minutes:02.0f}:{seconds:012.9f}')


with (FOLDER / "calls.jsonl").open("a") as calls:
    print(json.dumps([TOOL, *ARGUMENTS]), file=calls)
{"trtexec": trtexec, "gst-launch-1.0": gst_launch}[TOOL]()
