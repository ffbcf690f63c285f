"""Embed a folder of texts into a Parquet file. Kill it at any time and run it again: it goes on where it was.

pip install torch transformers pyarrow
python examples/corpus.py texts vectors.parquet    # with no GPU, add --simulate

If the folder is missing, it is filled with the paragraphs of Python's own reference, some of them corrupt.
"""

import argparse
import gzip
import logging
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow
import pyarrow.parquet

import gpulease

BATCH = 16
SCHEMA = pyarrow.schema({"file": pyarrow.string(), "vector": pyarrow.list_(pyarrow.float32())})
log = logging.getLogger("corpus")


def read(path):
    return gzip.decompress(path.read_bytes()).decode()


@gpulease.resident(gpu_memory="3GB", cpus=1, timeout="5m", load_timeout="15m")
class Embedder:
    def __init__(self, name):
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModel.from_pretrained(name).to(self.device).requires_grad_(False)

    def __call__(self, texts):
        log.debug("Embedding %d texts", len(texts))
        tokens = self.tokenizer(texts, padding=True, truncation=True, max_length=64, return_tensors="pt")
        tokens = tokens.to(self.device)
        sums = (self.model(**tokens).last_hidden_state * tokens["attention_mask"].unsqueeze(-1)).sum(1)
        return (sums / sums.norm(dim=1, keepdim=True)).cpu().numpy()


embed = Embedder("sentence-transformers/all-MiniLM-L6-v2")


def make_corpus(folder):
    paragraphs = [" ".join(each.split()) for name in sorted(topics) for each in topics[name].split("\n\n")]
    folder.mkdir()
    for number, text in enumerate([each for each in paragraphs if len(each) > 200][:300]):
        data = gzip.compress(text.encode())
        (folder / f"{number:03}.txt.gz").write_bytes(data[:50] if number % 40 == 11 else data)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--simulate", action="store_const", const=2)
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.DEBUG if options.verbose else logging.INFO)
    if not options.folder.exists():
        make_corpus(options.folder)
    paths = sorted(options.folder.glob("*.txt.gz"))
    vectors = gpulease.imap(
        embed,
        paths,
        prepare=read,
        batch_size=BATCH,
        errors="return",
        resume=options.output.with_suffix(".results"),
        simulate=options.simulate,
    )
    rows = []
    with pyarrow.parquet.ParquetWriter(options.output, SCHEMA) as writer:
        for path, vector in zip(paths, vectors, strict=True):
            if isinstance(vector, Exception):
                log.warning("Skipped %s: %s", path.name, vector)
            else:
                rows.append({"file": path.name, "vector": vector})
            if len(rows) == 10_000 or path == paths[-1]:
                writer.write_table(pyarrow.Table.from_pylist(rows, SCHEMA))
                rows = []


if __name__ == "__main__":
    main()
