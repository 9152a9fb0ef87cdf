// Unlocked append: the checkers append to one slice, so two can write the same element and a result is
// lost.
package main

import (
	"hash/adler32"
	"log"
	"sync"
)

var fixed string // Set by the linker in the fixed twin.

type report struct {
	mu        sync.Mutex
	checksums []uint32
}

func (r *report) add(checksum uint32) {
	if fixed != "" {
		r.mu.Lock()
		defer r.mu.Unlock()
	}
	checksums := append(r.checksums, checksum)
	r.checksums = checksums
}

func main() {
	files := []string{"alpha", "bravo", "charlie", "delta"}
	r := &report{checksums: make([]uint32, 0, len(files))}
	var checkers sync.WaitGroup
	for _, file := range files {
		checkers.Add(1)
		go func(content []byte) {
			defer checkers.Done()
			r.add(adler32.Checksum(content))
		}([]byte(file))
	}
	checkers.Wait()
	if len(r.checksums) != len(files) {
		log.Fatalf("%d checksums for %d files", len(r.checksums), len(files))
	}
}
