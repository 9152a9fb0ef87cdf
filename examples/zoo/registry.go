// Recursive read lock: Address holds the read lock and takes it again in Port. A writer that arrives in
// between blocks the second and waits for the first, and the runtime reports a deadlock.
package main

import (
	"log"
	"strconv"
	"sync"
)

var fixed string // Set by the linker in the fixed twin.

type service struct {
	mu   sync.RWMutex
	host string
	port int
}

func (s *service) Port() int {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.port
}

func (s *service) Address() string {
	s.mu.RLock()
	defer s.mu.RUnlock()
	var port int
	if fixed != "" {
		port = s.port
	} else {
		port = s.Port()
	}
	return s.host + ":" + strconv.Itoa(port)
}

func (s *service) Move(host string, port int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.host, s.port = host, port
}

func main() {
	s := &service{host: "blue", port: 80}
	moved, resolved := make(chan struct{}), make(chan string)
	go func() {
		s.Move("green", 8080)
		close(moved)
	}()
	go func() { resolved <- s.Address() }()
	if address := <-resolved; address != "blue:80" && address != "green:8080" {
		log.Fatalf("resolved to %s", address)
	}
	<-moved
}
