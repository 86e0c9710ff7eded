"""Tiny datasets in the real formats."""

import gzip
import io
import pickle
import struct
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import scipy.io
from PIL import Image

WNIDS = ["n03", "n01", "n04", "n02"]  # unsorted, as in wnids.txt
ETH_CLASSES = ["apple", "car", "cow", "cup", "dog", "horse", "pear", "tomato"]


def noise(count, *shape, seed=0):
    return np.random.RandomState(seed + count).randint(256, size=(count, *shape), dtype=np.uint8)


def write(root, files):
    for name, data in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return Path(root)


def archive(name, files):
    buffer = io.BytesIO()
    if name.lower().endswith(".zip"):
        with zipfile.ZipFile(buffer, "w") as packed:
            for path, data in files.items():
                packed.writestr(path, data)
    else:
        with tarfile.open(fileobj=buffer, mode="w" if name.endswith(".tar") else "w:gz") as packed:
            for path, data in files.items():
                info = tarfile.TarInfo(path)
                info.size = len(data)
                packed.addfile(info, io.BytesIO(data))
    return {name: buffer.getvalue()}


def under(prefix, files):
    return {f"{prefix}/{name}": data for name, data in files.items()}


def encode(pixels, kind="PNG"):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, kind)
    return buffer.getvalue()


def mnist(zipped=True):
    files = {}
    for prefix, count in (("train", 200), ("t10k", 40)):
        files[f"{prefix}-images-idx3-ubyte"] = struct.pack(">4I", 0x803, count, 28, 28) + noise(count, 28, 28).tobytes()
        files[f"{prefix}-labels-idx1-ubyte"] = struct.pack(">2I", 0x801, count) + bytes(i % 10 for i in range(count))
    return {f"{name}.gz": gzip.compress(data, mtime=0) for name, data in files.items()} if zipped else files


CIFAR10_NAMES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


def cifar10(version="python"):
    files = {}
    for seed, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        pixels, labels = noise(40, 3072, seed=seed), [i % 10 for i in range(40)]
        if version == "python":
            files[name] = pickle.dumps({"data": pixels, "labels": labels}, protocol=4)
        elif version == "binary":
            files[f"{name}.bin"] = np.column_stack([np.uint8(labels), pixels]).tobytes()
        else:
            for i, label in enumerate(labels):
                path = f"{'test' if seed == 5 else 'train'}/{CIFAR10_NAMES[label]}/{seed}_{i}.png"
                files[path] = encode(pixels[i].reshape(3, 32, 32).transpose(1, 2, 0))
    return files


def cifar100(version="python"):
    files, fine_to_coarse = {}, {0: 4, 1: 1, 2: 14, 3: 8}  # apple, aquarium_fish, baby, bear
    for name, count in (("train", 80), ("test", 20)):
        pixels, fine = noise(count, 3072), [i % 4 for i in range(count)]
        coarse = [fine_to_coarse[label] for label in fine]
        if version == "python":
            files[name] = pickle.dumps({b"data": pixels, b"fine_labels": fine, b"coarse_labels": coarse}, protocol=3)
        elif version == "binary":
            files[f"{name}.bin"] = np.column_stack([np.uint8(coarse), np.uint8(fine), pixels]).tobytes()
        else:
            for i, label in enumerate(fine):
                folder = ["apple", "aquarium_fish", "baby", "bear"][label]
                files[f"{name}/{folder}/{i}.png"] = encode(pixels[i].reshape(3, 32, 32).transpose(1, 2, 0))
    return files


def mat(count, digits=None):
    buffer = io.BytesIO()
    digits = np.arange(count) % 10 + 1 if digits is None else np.array(digits)
    scipy.io.savemat(buffer, {"X": noise(count, 32, 32, 3).transpose(1, 2, 3, 0), "y": np.uint8(digits)[:, None]})
    return buffer.getvalue()


def svhn():
    return {"train_32x32.mat": mat(200), "test_32x32.mat": mat(40)}


def tiny_imagenet(val="val/images/{name}"):
    files, annotations = {"wnids.txt": "\n".join(WNIDS).encode()}, ""
    files["words.txt"] = "".join(f"n0{i}\tthing {i}, synonym\n" for i in range(9)).encode()
    for number, wnid in enumerate(WNIDS):
        for i, pixels in enumerate(noise(25, 64, 64, 3, seed=number)):
            data = encode(pixels[..., 0] if i == 3 else pixels, "JPEG")
            if i < 20:
                files[f"train/{wnid}/images/{wnid}_{i}.JPEG"] = data
            else:
                name = f"val_{4 * i + number}.JPEG"
                files[val.format(name=name, wnid=wnid)] = data
                annotations += f"{name}\t{wnid}\t0\t0\t63\t63\n"
    return {**files, "val/val_annotations.txt": annotations.encode(), "test/images/test_0.JPEG": data}


def eth80(folder="{name}{number}"):
    files = {}
    for label, name in enumerate(ETH_CLASSES):
        for number in (1, 2, 3, 5, 14):
            for view, pixels in enumerate(noise(4, 16, 16, 3, seed=100 * label + number)):
                place, stem = folder.format(name=name, number=number, label=8 - label), f"{name}{number}-0{view}0-000"
                files[f"{place}/{stem}.png"] = encode(pixels)
                files[f"{place}/maps/{stem}-map.png"] = encode(pixels[..., 0])
    return files


def class_folders(count=25):
    return {
        f"{name}/{i}.png": encode(pixels)
        for seed, name in enumerate(["cat", "Dog", "train", "ant"])
        for i, pixels in enumerate(noise(count, 20 + seed, 23, 3, seed=seed))
    }
