"""Counts words in several threads. Without the lock, nmz finds a schedule that loses a count."""

import threading
from concurrent.futures import ThreadPoolExecutor


def count_words(texts: list[str], counts: dict[str, int]) -> int:
    if not texts:
        raise ValueError("nothing to count")
    lock = threading.Lock()

    def count(text: str) -> None:
        for word in text.split():
            with lock:
                seen = counts.get(word, 0)
                counts[word] = seen + 1

    with ThreadPoolExecutor(len(texts)) as workers:
        list(workers.map(count, texts))
    return len(counts)
