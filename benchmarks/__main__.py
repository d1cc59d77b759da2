import argparse
import os
import statistics
import tempfile
from pathlib import Path

from benchmarks import (
    adapting,
    aerial_and_pose,
    chart,
    classify,
    cluster,
    deep,
    detect,
    drop_in,
    filling,
    gpu,
    growth,
    learning,
    mosaic,
    offload,
    own_code,
    packed,
    promptness,
    recipes,
    regressions,
    segment,
    starting,
    tuning,
    user_dataset,
    video,
)
from benchmarks.race import Referee, stop_daemons
from prefetch.ipc.discovery import FOLDER_VARIABLE
from prefetch.system.children import WORKER_ENVIRONMENT

BENCHMARKS = {
    function.__name__: function
    for function in [
        recipes.imagenet,
        recipes.dino,
        recipes.yolo,
        recipes.yolo_masks,
        recipes.rtdetr,
        recipes.copy_paste,
        aerial_and_pose.yolo_pose,
        aerial_and_pose.yolo_obb,
        aerial_and_pose.jpeg_tiles,
        aerial_and_pose.tiff_tiles,
        own_code.own_code,
        drop_in.converted,
        drop_in.epoch_start,
        learning.learning,
        learning.yolo_accuracy,
        detect.detect,
        detect.detect_cached,
        detect.python_step,
        detect.boxes,
        classify.classify,
        filling.filling,
        filling.phones,
        classify.small,
        classify.frames,
        mosaic.mosaic,
        segment.segment,
        segment.own_samples,
        deep.multispectral,
        deep.deep_png,
        video.clips,
        video.every_frame,
        regressions.regressions,
        user_dataset.user_dataset,
        promptness.latency,
        promptness.storage,
        promptness.measuring,
        packed.packed,
        packed.s3,
        starting.starts,
        starting.huge_coco,
        starting.slow_starts,
        growth.collector,
        tuning.tune,
        adapting.adapting,
        adapting.stragglers,
        cluster.share,
        cluster.tcp,
        offload.offload,
        gpu.gpu,
        gpu.gpu_offload,
    ]
}


def main() -> None:
    listing = "\n".join(f"{name:14}{function.__doc__}" for name, function in BENCHMARKS.items())
    parser = argparse.ArgumentParser("./dev bench", epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default all")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=1, help="of each contender in each round")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the recipes' results")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {min(unknown)}")
    os.environ.update(WORKER_ENVIRONMENT)  # every peer gets the allocator settings that our workers have
    results: recipes.Results = {}
    for name in options.names or BENCHMARKS:
        print(f"### {name}\n\n{BENCHMARKS[name].__doc__}\n", flush=True)
        referee = Referee(options.rounds, options.seconds)
        with tempfile.TemporaryDirectory(prefix="pf", dir="/tmp") as folder:
            os.environ[FOLDER_VARIABLE] = f"{folder}/run"
            os.environ["PREFETCH_CACHE_DIR"] = f"{folder}/home"
            try:
                results |= BENCHMARKS[name](referee, Path(folder)) or {}
            finally:
                stop_daemons()
        if referee.spreads:
            print(f"Spread: {statistics.median(referee.spreads):.0%}\n", flush=True)
    if results and options.chart:
        chart.draw(results, options.chart)


if __name__ == "__main__":
    main()
