"""Search Python's own reference: one small model embeds its paragraphs, and another reranks the closest.

pip install torch transformers
python examples/search.py              # or, with no GPU: python examples/search.py --simulate
"""

import sys
from pydoc_data.topics import topics

import numpy
from distributed import Client

import gpulease

QUESTIONS = ["How do I leave a loop early?", "How do I check a condition while debugging?", "How do I remove a name?"]
BATCH, CLOSEST = 32, 16


class Model:
    def __init__(self, kind, name):
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = getattr(transformers, kind).from_pretrained(name).to(self.device).requires_grad_(False)

    def tokens(self, *texts):
        return self.tokenizer(*texts, padding=True, truncation=True, max_length=96, return_tensors="pt").to(self.device)


@gpulease.resident(gpu_memory="3GB", cpus=1, timeout="5m", load_timeout="15m")
class Embedder(Model):
    def __init__(self, name):
        super().__init__("AutoModel", name)

    def __call__(self, texts):
        tokens = self.tokens(texts)
        sums = (self.model(**tokens).last_hidden_state * tokens["attention_mask"].unsqueeze(-1)).sum(1)
        return (sums / sums.norm(dim=1, keepdim=True)).cpu().numpy()


@gpulease.resident(gpu_memory="3GB", cpus=1, timeout="5m", load_timeout="15m")
class Reranker(Model):
    def __init__(self, name):
        super().__init__("AutoModelForSequenceClassification", name)

    def best(self, question, texts):
        return texts[int(self.model(**self.tokens([question] * len(texts), texts)).logits.argmax())]


embed = Embedder("sentence-transformers/all-MiniLM-L6-v2")
rerank = Reranker("cross-encoder/ms-marco-MiniLM-L6-v2")

chapters = ("assert", "break", "class", "continue", "del", "for", "global", "import", "raise", "try", "while", "with")
paragraphs = [" ".join(each.split()) for name in chapters for each in topics[name].split("\n\n") if len(each) > 80]
batches = [paragraphs[start : start + BATCH] for start in range(0, len(paragraphs), BATCH)]

pool = {"simulate": 2} if "--simulate" in sys.argv else {}
with gpulease.LocalCluster(**pool) as cluster, Client(cluster) as client:
    vectors = numpy.concatenate(client.gather(client.map(embed, batches)))
    asked = client.submit(embed, QUESTIONS).result()
    closest = [[paragraphs[n] for n in numpy.argsort(-scores)[:CLOSEST]] for scores in asked @ vectors.T]
    for question, answer in zip(QUESTIONS, client.gather(client.map(rerank.best, QUESTIONS, closest)), strict=True):
        print(f"{question}\n  {answer}")
    for model in gpulease.status(client)["models"]:
        print(f"{model['name']}: loads {model['loads']}, reloads {model['reloads']}, calls {model['calls']}")
