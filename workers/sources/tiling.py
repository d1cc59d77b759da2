"""Turns a table of images into a table of their tiles. Each tile lists the objects that reach into it."""

from dataclasses import replace

import numpy as np

from prefetch.errors import ConfigError
from prefetch.shard.geometry import areas, clipped, twice
from prefetch.shard.oriented_boxes import bounds_of, clipped_polygons
from prefetch.system.arrays import Array
from prefetch.system.threads import overlapped
from prefetch.workers.faults import BadSampleError, is_bad_sample
from prefetch.workers.index.scan_log import ScanLog
from prefetch.workers.index.table import ObjectTable, Table, Tiling, text_column
from prefetch.workers.sources.base import BuiltInSource
from prefetch.workers.storage.files import ArrayRow, LooseFile, StoredFile
from prefetch.workers.storage.packs import PackedFile, PackReader
from prefetch.workers.storage.tiff_windows import layout_of

MAX_TILES = 50_000_000

_BY_IMAGE = ("secret_names", "labels", "label_rows")  # further columns that a table may have


def with_tiles(table: Table, source: BuiltInSource, scan_log: ScanLog) -> Table:
    """It comes after `part`, so that the tiles of an image stay together."""
    settings = source.tiles
    if settings is None:
        return table
    if source.parts or source.user_code():
        raise ConfigError("tiles are for built-in sources. In a mix, give them to each of its sources.")
    used, sizes = table.used(), _sizes(table, source, scan_log)
    grids, count = [], 0
    for width, height in sizes[used].tolist():
        columns, rows = settings.spans(width, 0), settings.spans(height, 1)
        if (count := count + len(columns) * len(rows)) > MAX_TILES:
            raise ConfigError(f"it has more than the limit of {MAX_TILES:,} tiles. Make them larger.")
        grids.append((columns, rows))
    rectangles = [np.hstack([np.tile(x, (len(y), 1)), y.repeat(len(x), axis=0)])[:, [0, 2, 1, 3]] for x, y in grids]
    images = used.repeat(list(map(len, rectangles)))
    tiling = Tiling(table, sizes, images, np.concatenate(rectangles))
    tiles = replace(
        table,
        count=len(images),
        tiling=tiling,
        names=text_column(map(str, images.tolist())) if table.names is None else table.names[images],
        ids=images if table.ids is None else table.ids[images],
        sizes=tiling.rectangles[:, 2:] - tiling.rectangles[:, :2],
        extras={name: column[images] for name, column in table.extras.items()} | {"tile": tiling.rectangles},
        maps={name: column[images] for name, column in table.maps.items()},
        packs=table.packs and table.packs.taken(images),
        objects=table.objects and _objects_by_tile(table.objects, tiling, grids, scan_log),
        members=None,
        saved_hash=None,
        **{name: column[images] for name in _BY_IMAGE if (column := getattr(table, name)) is not None},
    )
    return tiles if getattr(source, "keep_empty", True) else _without_empty(tiles, scan_log)


def _sizes(table: Table, source: BuiltInSource, scan_log: ScanLog) -> Array:
    """(count, 2). An image that cannot be read has size 0, and so one tile, which is reported when its turn comes."""
    from prefetch.workers.pixels.decode import read_header  # it needs OpenCV, as the settings do not

    sizes = np.zeros((table.count, 2), np.int64) if table.sizes is None else np.array(table.sizes)
    read_rows = source.with_local_files(table.version, scan_log.recorder).row_reader(table)
    packs = table.packs and PackReader(table.packs, scan_log.recorder.progress, downloads=False)

    def size_of(image: int) -> tuple[int, int]:
        scan_log.recorder.progress()
        file: StoredFile
        if read_rows:
            file = ArrayRow(read_rows, image)
        elif packs and table.packs and table.packs.holds(image):
            file = PackedFile(packs, image)
        else:
            file = LooseFile(path := table.path(image), table.version(path))
            scan_log.stamp(path)
        try:
            if layout := layout_of(file):
                return layout.size
            with file.open() as opened:
                return read_header(opened, source.exif == "apply").size
        except (BadSampleError, OSError) as error:
            if is_bad_sample(error, from_user_code=False):
                return 0, 0
            raise

    unknown = table.used()[~sizes[table.used()].all(axis=1)].tolist()
    sizes[unknown] = np.reshape(list((overlapped if table.root else map)(size_of, unknown)), (-1, 2))
    if packs:
        packs.end_shard()
    return sizes


def _objects_by_tile(
    objects: ObjectTable, tiling: Tiling, grids: list[tuple[Array, Array]], scan_log: ScanLog
) -> ObjectTable:
    """They keep the coordinates of the whole image. `grids` has the spans of each used image's columns and rows."""
    tiles, rows, first_tile = [], [], 0
    for image, (across, down) in zip(tiling.whole.used().tolist(), grids, strict=True):
        scan_log.recorder.progress()
        own = np.arange(*objects.bounds[image : image + 2])
        scale = tiling.sizes[image] if objects.relative else np.ones(2)
        boxes = objects.columns["boxes"][own] * twice(scale)
        # The first and the last tile that each box meets along an axis, and from those every tile that it meets.
        left, top = (spans[:, 1].searchsorted(boxes[:, axis], "right") for axis, spans in enumerate((across, down)))
        right, bottom = (spans[:, 0].searchsorted(boxes[:, 2 + axis]) for axis, spans in enumerate((across, down)))
        widths = np.maximum(right - left, 0)
        counts = widths * np.maximum(bottom - top, 0)
        owner = np.arange(len(own)).repeat(counts)
        y, x = np.divmod(np.arange(len(owner)) - (counts.cumsum() - counts)[owner], widths[owner])
        met = first_tile + (top[owner] + y) * len(across) + left[owner] + x
        parts = clipped(boxes[owner], tiling.rectangles[met])
        if "corners" in objects.columns:
            corners = objects.columns["corners"][own[owner]] * scale
            parts = np.where(np.isnan(corners[:, 0, :1]), parts, bounds_of(clipped_polygons(corners, parts)))
        tiles.append(met[areas(parts) > 0])
        rows.append(own[owner][areas(parts) > 0])
        first_tile += len(across) * len(down)
    tile_of = np.concatenate(tiles)
    order = np.argsort(tile_of, kind="stable")
    taken = np.concatenate(rows)[order]
    return replace(
        objects,
        bounds=np.searchsorted(tile_of[order], np.arange(first_tile + 1)),
        columns={name: column[taken] for name, column in objects.columns.items()},
        outlines=objects.outlines and objects.outlines.taken(taken),
    )


def _without_empty(tiles: Table, scan_log: ScanLog) -> Table:
    if not tiles.objects:
        return tiles
    tile_of = np.arange(tiles.count).repeat(np.diff(tiles.objects.bounds))
    members = np.unique(tile_of[tiles.objects.columns["iscrowd"] == 0])
    if len(empty := np.setdiff1d(np.arange(tiles.count), members)):
        scan_log.count("tiles without an object, left out by keep_empty: false", tiles.describe(empty[0]), len(empty))
    return replace(tiles, members=members)
