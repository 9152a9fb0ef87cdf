// Split critical section: Flush copies the batch under the lock and clears it under the lock again, which
// drops an event that was added in between.
package main

import (
	"log"
	"sync"
)

var fixed string // Set by the linker in the fixed twin.

type batcher struct {
	mu      sync.Mutex
	pending []string
}

func (b *batcher) Add(event string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.pending = append(b.pending, event)
}

func (b *batcher) Flush() []string {
	b.mu.Lock()
	batch := b.pending
	if fixed == "" {
		b.mu.Unlock()
		b.mu.Lock()
	}
	b.pending = nil
	b.mu.Unlock()
	return batch
}

func main() {
	events := []string{"login", "search", "logout"}
	b := &batcher{pending: make([]string, 0, len(events))}
	added, flushed := make(chan struct{}), make(chan []string)
	go func() {
		for _, event := range events {
			b.Add(event)
		}
		close(added)
	}()
	go func() { flushed <- b.Flush() }()
	sent := <-flushed
	<-added
	if sent = append(sent, b.Flush()...); len(sent) != len(events) {
		log.Fatalf("sent %q of %q", sent, events)
	}
}
